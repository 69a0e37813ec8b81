//! Makes a cluster's authority and certificates.

use std::fs;
use std::path::Path;

use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose,
};
use time::{Duration, OffsetDateTime};
use wasmgrid_model::{Error, Result};
use wasmgrid_replace::Access;

use crate::Role;

/// The name that only a node's certificate bears, and that every caller checks for. So no client can pose as a node,
/// and nodes need no certificate per host.
pub(crate) const NODE_NAME: &str = "node.wasmgrid.invalid";
const AUTHORITY_FILE: &str = "authority.pem";
const AUTHORITY_DAYS: i64 = 30 * 365;
const CERTIFICATE_DAYS: i64 = 2 * 365;

type Failure = Box<dyn std::error::Error>;

/// What [`issue_certificates`] did.
#[derive(Debug)]
pub struct Issued {
    /// Whether the folder had an authority already, so that old and new certificates trust each other.
    pub renewed: bool,
}

/// Writes a file for each role into `folder`, under the authority there or a new one. Only their owner can read them.
pub fn issue_certificates(folder: &Path) -> Result<Issued> {
    issue(folder).map_err(|error| Error::refused(format!("cannot write certificates in {}: {error}", folder.display())))
}

fn issue(folder: &Path) -> Result<Issued, Failure> {
    wasmgrid_replace::create_folder(folder, Access::Private)?;
    let file_of = |role: Role| folder.join(format!("{role}.pem"));
    let path = folder.join(AUTHORITY_FILE);
    let renewed = path.try_exists()?;
    if !renewed {
        if Role::ALL.into_iter().any(|role| file_of(role).exists()) {
            let advice = "put it back to renew them, or name an empty folder for a new cluster";
            return Err(format!("it has certificates but not their {AUTHORITY_FILE}; {advice}").into());
        }
        write_private(&path, &new_authority()?)?;
    }
    let pem = fs::read_to_string(&path)?;
    let damaged = || format!("{AUTHORITY_FILE} is damaged; restore it from a copy");
    let (key, authority) = pem.split_at(pem.find("-----BEGIN CERTIFICATE").ok_or_else(damaged)?);
    let issuer = Issuer::from_ca_cert_pem(authority, KeyPair::from_pem(key).map_err(|_| damaged())?)?;
    for role in Role::ALL {
        let mut params = params(role.name(), CERTIFICATE_DAYS);
        params.extended_key_usages.push(ExtendedKeyUsagePurpose::ClientAuth);
        if role == Role::Node {
            params.extended_key_usages.push(ExtendedKeyUsagePurpose::ServerAuth);
            params.subject_alt_names.push(rcgen::SanType::DnsName(NODE_NAME.try_into()?));
        }
        let key = new_key()?;
        let certificate = params.signed_by(&key, &issuer)?;
        write_private(&file_of(role), &format!("{}{}{authority}", key.serialize_pem(), certificate.pem()))?;
    }
    Ok(Issued { renewed })
}

fn new_authority() -> Result<String, Failure> {
    let mut params = params(&format!("wasmgrid authority {:016x}", fastrand::u64(..)), AUTHORITY_DAYS);
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    let key = new_key()?;
    Ok(key.serialize_pem() + &params.self_signed(&key)?.pem())
}

/// With the library's default, P-384, handshakes took half of a short command's time.
fn new_key() -> Result<KeyPair, rcgen::Error> {
    KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)
}

fn params(name: &str, days: i64) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, name);
    // A day early, for machines whose clocks run behind.
    params.not_before = OffsetDateTime::now_utc() - Duration::days(1);
    params.not_after = OffsetDateTime::now_utc() + Duration::days(days);
    params
}

/// Replaces the file in one step, since a client may be reading it.
fn write_private(path: &Path, text: &str) -> std::io::Result<()> {
    wasmgrid_replace::write(path, text.as_bytes(), Access::Private)
}
