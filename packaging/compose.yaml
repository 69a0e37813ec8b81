# Three nodes on one machine, to try things out.
#
#   docker compose --file packaging/compose.yaml up --detach
#   docker compose --file packaging/compose.yaml run --rm admin status
#
# Clients talk to every node by its name, so they must be on this project's network.

name: wasmgrid

x-image: &image
  image: wasmgrid:0.1.0
  pull_policy: never

x-node: &node
  <<: *image
  depends_on:
    certs: { condition: service_completed_successfully }
  restart: on-failure
  # On SIGTERM a node hands its primaries over first.
  stop_grace_period: 90s
  healthcheck:
    test: [CMD, curl, --fail, --silent, "http://127.0.0.1:7402/ready"]
    interval: 2s
    start_period: 60s

x-settings: &settings
  WASMGRID_JOIN: &nodes n1:7401,n2:7401,n3:7401
  # Each would otherwise count on most of the machine's.
  WASMGRID_MAX_MEMORY: 1GiB

services:
  certs:
    <<: *image
    build: { context: .., dockerfile: packaging/Dockerfile }
    command: [certs, /certs]
    volumes: ["certs:/certs"]
  n1:
    <<: *node
    environment: { <<: *settings, WASMGRID_NAME: n1, WASMGRID_ADVERTISE: "n1:7401" }
    volumes: ["certs:/certs:ro", "n1:/data"]
  n2:
    <<: *node
    environment: { <<: *settings, WASMGRID_NAME: n2, WASMGRID_ADVERTISE: "n2:7401" }
    volumes: ["certs:/certs:ro", "n2:/data"]
  n3:
    <<: *node
    environment: { <<: *settings, WASMGRID_NAME: n3, WASMGRID_ADVERTISE: "n3:7401" }
    volumes: ["certs:/certs:ro", "n3:/data"]
  # It forms the cluster, which is harmless to repeat, and runs any other command.
  admin:
    <<: *image
    depends_on: [n1, n2, n3]
    restart: on-failure
    command: [init]
    environment: { WASMGRID_ADDRESS: *nodes, WASMGRID_CREDENTIALS: /certs/admin.pem }
    volumes: ["certs:/certs:ro"]

volumes: { certs: {}, n1: {}, n2: {}, n3: {} }
