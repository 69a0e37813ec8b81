# From the root of the source: docker build --file packaging/Dockerfile --tag wasmgrid:0.1.0 .

FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo install --locked --path host/cli --root /built

FROM debian:bookworm-slim
RUN apt-get update \
    && apt-get install --yes --no-install-recommends curl \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 7401 --user-group --home-dir /data wasmgrid \
    && install --directory --owner wasmgrid --group wasmgrid /data /certs
COPY --from=build /built/bin/wasmgrid /usr/local/bin/
USER 7401:7401
ENV WASMGRID_LISTEN=0.0.0.0:7401 \
    WASMGRID_METRICS=0.0.0.0:7402 \
    WASMGRID_DATA=/data/node \
    WASMGRID_CREDENTIALS=/certs/node.pem
EXPOSE 7401/udp 7402/tcp
ENTRYPOINT ["wasmgrid"]
CMD ["node"]
