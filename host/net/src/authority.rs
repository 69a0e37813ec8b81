//! Makes a cluster's authority and certificates.

use std::fs;
use std::net::IpAddr;
use std::path::Path;

use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose,
};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName};
use time::{Duration, OffsetDateTime};
use wasmgrid_model::{Error, Result};
use wasmgrid_replace::Access;
use x509_parser::extensions::GeneralName;

use crate::Role;

/// The name that only a node's certificate bears, and that every caller checks for. So no client can pose as a node,
/// and nodes need no certificate per host.
pub(crate) const NODE_NAME: &str = "node.wasmgrid.invalid";
const AUTHORITY_FILE: &str = "authority.pem";
/// The authority's certificate without its key, for PostgreSQL's clients to check a node by.
pub const ROOT_FILE: &str = "root.crt";
/// A node's certificate always bears these.
const LOOPBACK_HOSTS: [&str; 3] = ["localhost", "127.0.0.1", "::1"];
const AUTHORITY_DAYS: i64 = 30 * 365;
const CERTIFICATE_DAYS: i64 = 2 * 365;

type Failure = Box<dyn std::error::Error>;

/// What [`issue_certificates`] did.
#[derive(Debug)]
pub struct Issued {
    /// Whether the folder had an authority already, so that old and new certificates trust each other.
    pub renewed: bool,
    /// The hosts that the nodes' certificate names, besides loopback.
    pub hosts: Vec<String>,
}

/// Writes a file for each role into `folder`, under the authority there or a new one. Only their owner can read them.
pub fn issue_certificates(folder: &Path) -> Result<Issued> {
    issue_certificates_for(folder, &[])
}

/// The same, and the nodes' certificate names these hosts or, if none is given, those that it named before.
pub fn issue_certificates_for(folder: &Path, hosts: &[String]) -> Result<Issued> {
    issue(folder, hosts)
        .map_err(|error| Error::refused(format!("cannot write certificates in {}: {error}", folder.display())))
}

fn issue(folder: &Path, hosts: &[String]) -> Result<Issued, Failure> {
    if let Some(host) = hosts.iter().find(|host| ServerName::try_from(host.trim_start_matches("*.")).is_err()) {
        return Err(format!("{host:?} is not a host's name or IP address; write it without a port").into());
    }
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
    let mut hosts = if hosts.is_empty() { hosts_in(&file_of(Role::Node)).unwrap_or_default() } else { hosts.to_vec() };
    hosts.retain(|host| host != NODE_NAME && !LOOPBACK_HOSTS.contains(&host.as_str()));
    for role in Role::ALL {
        let mut params = params(role.name(), CERTIFICATE_DAYS);
        // Python's strict checks, which are its default, demand this.
        params.use_authority_key_identifier_extension = true;
        params.extended_key_usages.push(ExtendedKeyUsagePurpose::ClientAuth);
        if role == Role::Node {
            params.extended_key_usages.push(ExtendedKeyUsagePurpose::ServerAuth);
            let names = [NODE_NAME].into_iter().chain(LOOPBACK_HOSTS).map(String::from).chain(hosts.clone());
            params.subject_alt_names = CertificateParams::new(Vec::from_iter(names))?.subject_alt_names;
        }
        let key = new_key()?;
        let certificate = params.signed_by(&key, &issuer)?;
        write_private(&file_of(role), &format!("{}{}{authority}", key.serialize_pem(), certificate.pem()))?;
    }
    wasmgrid_replace::write(&folder.join(ROOT_FILE), authority.as_bytes(), Access::Usual)?;
    Ok(Issued { renewed, hosts })
}

/// The hosts that a file's certificate names, even if it has expired.
fn hosts_in(file: &Path) -> Option<Vec<String>> {
    let certificate = CertificateDer::from_pem_file(file).ok()?;
    let (_, parsed) = x509_parser::parse_x509_certificate(&certificate).ok()?;
    let host = |name: &GeneralName<'_>| match *name {
        GeneralName::DNSName(name) => Some(name.to_owned()),
        GeneralName::IPAddress(bytes) => {
            let address = <[u8; 4]>::try_from(bytes).map(IpAddr::from);
            Some(address.or_else(|_| <[u8; 16]>::try_from(bytes).map(IpAddr::from)).ok()?.to_string())
        }
        _ => None,
    };
    Some(parsed.subject_alternative_name().ok()??.value.general_names.iter().filter_map(host).collect())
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
