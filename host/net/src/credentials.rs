//! A key, its certificate and the cluster's authority, from one PEM file.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use wasmgrid_model::{Error, Result, Role};

/// Proves who a client or node is, and which cluster it trusts. `wasmgrid certs` writes the files.
#[derive(Clone)]
pub struct Credentials {
    pub(crate) key: Arc<PrivateKeyDer<'static>>,
    pub(crate) certificate: CertificateDer<'static>,
    pub(crate) authority: CertificateDer<'static>,
    role: Role,
    expires: i64,
}

impl Credentials {
    /// Reads a file such as `admin.pem`.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let pem = std::fs::read(path).map_err(|error| Error::refused(error.to_string()));
        pem.and_then(|pem| Self::from_pem(&pem))
            .map_err(|error| error.context(format!("credentials {}", path.display())))
    }

    /// Reads the contents of such a file: a private key, its certificate, then the authority's.
    pub fn from_pem(pem: &[u8]) -> Result<Self> {
        let bad = || Error::refused("not a credentials file; use one that `wasmgrid certs` wrote, such as admin.pem");
        let key = PrivateKeyDer::from_pem_slice(pem).map_err(|_| bad())?;
        let certificates: Vec<_> = CertificateDer::pem_slice_iter(pem).collect::<Result<_, _>>().map_err(|_| bad())?;
        let [certificate, authority] = certificates.try_into().map_err(|_| bad())?;
        let (role, expires) = inspect(&certificate).ok_or_else(bad)?;
        if expires < time::OffsetDateTime::now_utc().unix_timestamp() {
            return Err(Error::refused(
                "the certificate has expired; renew it by running `wasmgrid certs` on its folder",
            ));
        }
        Ok(Self { key: Arc::new(key), certificate, authority, role, expires })
    }

    /// What its holder may do.
    pub fn role(&self) -> Role {
        self.role
    }

    /// Its certificate, as a TLS peer is shown it.
    pub fn certificate(&self) -> &CertificateDer<'static> {
        &self.certificate
    }

    /// TLS for a port whose clients may show one of the cluster's certificates, or none.
    pub fn open_tls(&self) -> Result<rustls::ServerConfig> {
        let build = || -> Result<_, Box<dyn std::error::Error>> {
            let verifier = WebPkiClientVerifier::builder_with_provider(self.roots()?, provider());
            Ok(rustls::ServerConfig::builder_with_provider(provider())
                .with_protocol_versions(&[&rustls::version::TLS13])?
                .with_client_cert_verifier(verifier.allow_unauthenticated().build()?)
                .with_single_cert(vec![self.certificate.clone()], self.key.clone_key())?)
        };
        build().map_err(|error| Error::refused(format!("cannot use these credentials: {error}")))
    }

    pub(crate) fn roots(&self) -> Result<Arc<rustls::RootCertStore>, rustls::Error> {
        let mut roots = rustls::RootCertStore::empty();
        roots.add(self.authority.clone()).map(|()| Arc::new(roots))
    }

    /// When the certificate expires, in seconds since 1970.
    pub fn expires(&self) -> i64 {
        self.expires
    }
}

impl fmt::Debug for Credentials {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Credentials").field("role", &self.role).finish_non_exhaustive()
    }
}

#[allow(deprecated, reason = "ring lacks post-quantum key exchange, but builds in seconds with only a C compiler")]
pub(crate) fn provider() -> Arc<rustls::crypto::CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

/// The role of a certificate that TLS has verified.
pub fn role_of(certificate: &CertificateDer<'_>) -> Option<Role> {
    inspect(certificate).map(|(role, _)| role)
}

/// A certificate's role, which is its common name, and when it expires.
pub(crate) fn inspect(certificate: &CertificateDer<'_>) -> Option<(Role, i64)> {
    let (_, parsed) = x509_parser::parse_x509_certificate(certificate).ok()?;
    let name = parsed.subject().iter_common_name().next()?.as_str().ok()?;
    Some((Role::ALL.into_iter().find(|role| role.name() == name)?, parsed.validity().not_after.timestamp()))
}
