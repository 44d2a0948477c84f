//! A throwaway CA, and one serving certificate for everything that listens.

use anyhow::Result;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};

use super::{API_SERVICE_ADDRESS, NODE_ADDRESS};
use crate::sandbox::Sandbox;

/// The paths of the files.
#[derive(Clone)]
pub struct Pki {
    pub ca: String,
    /// Holds `tls.crt` and `tls.key`.
    pub folder: String,
    pub certificate: String,
    pub key: String,
    /// Signs service account tokens, as ES256.
    pub token_signing_key: String,
    pub(super) token_public_key: String,
}

impl Pki {
    pub fn create(sandbox: &Sandbox) -> Result<Self> {
        let mut ca = CertificateParams::default();
        ca.distinguished_name.push(DnType::CommonName, "testbed CA");
        ca.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let ca = CertifiedIssuer::self_signed(ca, KeyPair::generate()?)?;

        let names = ["localhost", "127.0.0.1", NODE_ADDRESS, API_SERVICE_ADDRESS, "kubernetes.default.svc"];
        let key = KeyPair::generate()?;
        let certificate = CertificateParams::new(names.map(String::from))?.signed_by(&key, &ca)?;

        let tokens = KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?;
        Ok(Self {
            ca: sandbox.write("pki/ca.crt", ca.pem())?,
            folder: sandbox.path("pki"),
            certificate: sandbox.write("pki/tls.crt", certificate.pem())?,
            key: sandbox.write("pki/tls.key", key.serialize_pem())?,
            token_signing_key: sandbox.write("pki/tokens.key", tokens.serialize_pem())?,
            token_public_key: sandbox.write("pki/tokens.pub", tokens.public_key_pem())?,
        })
    }
}
