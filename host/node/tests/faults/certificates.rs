//! Certificates that give every handshake the same size, so that a run repeats. The usual ones do not, because an ECDSA
//! signature varies in length.

use rcgen::ExtendedKeyUsagePurpose::{ClientAuth, ServerAuth};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair, PKCS_ED25519};
use wasmgrid_net::{Credentials, Role};

/// The credentials of these roles, under one new authority.
pub fn issue<const N: usize>(roles: [Role; N]) -> [Credentials; N] {
    let new_key = || KeyPair::generate_for(&PKCS_ED25519).unwrap();
    let mut authority = params("authority");
    authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    let authority = CertifiedIssuer::self_signed(authority, new_key()).unwrap();
    roles.map(|role| {
        let (mut params, key) = (params(role.name()), new_key());
        params.extended_key_usages = vec![ClientAuth, ServerAuth];
        let pem = key.serialize_pem() + &params.signed_by(&key, &authority).unwrap().pem() + &authority.pem();
        Credentials::from_pem(pem.as_bytes()).unwrap()
    })
}

fn params(name: &str) -> CertificateParams {
    let mut params = CertificateParams::new(["node.wasmgrid.invalid".to_owned()]).unwrap();
    params.distinguished_name.push(DnType::CommonName, name);
    params.serial_number = Some(1.into());
    params
}
