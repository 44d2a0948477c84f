//! A client's TLS, on ring.

use std::sync::Arc;

use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, Error, InconsistentKeys, OtherError, RootCertStore,
    SignatureScheme,
    client::{
        WebPkiServerVerifier,
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
        verify_server_name,
    },
    crypto::{CryptoProvider, ring},
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime, pem::PemObject},
    server::ParsedCertificate,
    sign::CertifiedKey,
};

#[allow(deprecated, reason = "ring has no post-quantum key exchange, and in return builds with only a C compiler")]
pub fn provider() -> Arc<CryptoProvider> {
    Arc::new(ring::default_provider())
}

/// Trusts `roots`. `given` are those of them that the user supplied, and a server may also present one as its own.
pub fn client_config(roots: RootCertStore, given: Vec<CertificateDer<'static>>) -> Result<ClientConfig, Error> {
    let builder = ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions()?;
    let verifier = Arc::new(Verifier::new(roots, given)?);
    Ok(builder.dangerous().with_custom_certificate_verifier(verifier).with_no_client_auth())
}

/// Trusts any server, for a user who has said `insecure-skip-tls-verify`.
pub fn unverified_client_config() -> Result<ClientConfig, Error> {
    let builder = ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions()?;
    Ok(builder.dangerous().with_custom_certificate_verifier(Arc::new(Unverified)).with_no_client_auth())
}

/// A client's certificates and key, from PEM. The error quotes neither.
pub fn client_identity(chain: &[u8], key: &[u8]) -> Result<CertifiedKey, &'static str> {
    let chain = Vec::from_iter(CertificateDer::pem_slice_iter(chain).flatten());
    if chain.is_empty() {
        return Err("the client certificate is not in PEM form");
    }
    let key = PrivateKeyDer::from_pem_slice(key).map_err(|_| "the client key is not an unencrypted key in PEM form")?;
    // Like Go, this goes by the key's bytes and not by its label.
    let key = PrivateKeyDer::try_from(key.secret_der().to_vec()).unwrap_or(key);
    let key = provider().key_provider.load_private_key(key).map_err(
        |_| "the client key must be RSA of 2048 to 4096 bits, Ed25519, or P-256 or P-384 with its public half",
    )?;
    let identity = CertifiedKey::new(chain, key);
    match identity.keys_match() {
        Err(Error::InconsistentKeys(InconsistentKeys::KeyMismatch)) => Err("the client key is not the certificate's"),
        // webpki cannot read an X.509 version 1 certificate. Only the server needs to.
        _ => Ok(identity),
    }
}

/// Why a server's certificate is refused, for its user. rustls prints most of these causes as Rust values.
pub fn explain(fault: &CertificateError) -> String {
    let cause = match (fault, webpki_cause(fault)) {
        (
            CertificateError::NotValidForNameContext { .. }
            | CertificateError::ExpiredContext { .. }
            | CertificateError::NotValidYetContext { .. }
            | CertificateError::InvalidPurposeContext { .. },
            _,
        ) => return fault.to_string(),
        (CertificateError::UnknownIssuer | CertificateError::BadSignature, _) => "is signed by an unknown CA",
        (
            CertificateError::UnsupportedSignatureAlgorithmContext { .. }
            | CertificateError::UnsupportedSignatureAlgorithmForPublicKeyContext { .. },
            _,
        ) => "is signed in a way that is not supported, such as with SHA-1, with P-521, or by ECDSA with SHA-512",
        (_, Some(webpki::Error::CaUsedAsEndEntity)) => "is marked as a CA; issue it with CA:FALSE, or trust it itself",
        (_, Some(webpki::Error::UnsupportedCertVersion)) => "is of X.509 version 1, which cannot name a host",
        (_, Some(webpki::Error::NameConstraintViolation)) => "has a name that its CA may not certify",
        _ => "is malformed, or breaks a rule of its CA",
    };
    format!("its certificate {cause}")
}

fn webpki_cause(fault: &CertificateError) -> Option<&webpki::Error> {
    match fault {
        CertificateError::Other(OtherError(cause)) => cause.downcast_ref(),
        _ => None,
    }
}

fn is_self_issued(certificate: &CertificateDer) -> bool {
    webpki::EndEntityCert::try_from(certificate).is_ok_and(|parsed| parsed.issuer() == parsed.subject())
}

#[derive(Debug)]
struct Unverified;

impl ServerCertVerifier for Unverified {
    fn verify_server_cert(
        &self,
        _: &CertificateDer,
        _: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn verify_tls13_signature(
        &self,
        _: &[u8],
        _: &CertificateDer,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        provider().signature_verification_algorithms.supported_schemes()
    }
}

/// Also trusts a server whose own certificate was given, as Go does. webpki wants an issuer even then, and refuses the
/// self-signed certificates of `openssl req -x509`, which are marked as CAs.
#[derive(Debug)]
struct Verifier {
    webpki: Arc<WebPkiServerVerifier>,
    given: Vec<CertificateDer<'static>>,
}

impl Verifier {
    fn new(roots: RootCertStore, given: Vec<CertificateDer<'static>>) -> Result<Self, Error> {
        let webpki = WebPkiServerVerifier::builder_with_provider(roots.into(), provider()).build();
        Ok(Self { webpki: webpki.map_err(|error| Error::General(error.to_string()))?, given })
    }
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        own: &CertificateDer,
        intermediates: &[CertificateDer],
        name: &ServerName,
        ocsp_response: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        // webpki has checked the dates before either of these errors, and has yet to check the name.
        let fault = match self.webpki.verify_server_cert(own, intermediates, name, ocsp_response, now) {
            Err(Error::InvalidCertificate(fault))
                if fault == CertificateError::UnknownIssuer
                    || webpki_cause(&fault) == Some(&webpki::Error::CaUsedAsEndEntity) =>
            {
                fault
            }
            verdict => return verdict,
        };
        if !self.given.iter().any(|given| given == own) {
            return Err(if is_self_issued(own) { CertificateError::UnknownIssuer } else { fault }.into());
        }
        verify_server_name(&ParsedCertificate::try_from(own)?, name).map(|()| ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.webpki.verify_tls12_signature(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.webpki.verify_tls13_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.webpki.supported_verify_schemes()
    }
}

#[cfg(test)]
mod tests {
    use rcgen::{BasicConstraints, CertificateParams, IsCa, KeyPair, date_time_ymd};

    use super::*;

    fn self_signed_ca(expires_in: i32) -> CertificateDer<'static> {
        let mut params = CertificateParams::new(["registry.example".to_owned()]).unwrap();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.not_after = date_time_ymd(expires_in, 1, 1);
        params.self_signed(&KeyPair::generate().unwrap()).unwrap().der().clone()
    }

    fn issued_by_a_stranger(expires_in: i32) -> CertificateDer<'static> {
        let mut issuer = CertificateParams::default();
        issuer.distinguished_name.push(rcgen::DnType::CommonName, "stranger");
        let issuer = rcgen::Issuer::new(issuer, KeyPair::generate().unwrap());
        let mut params = CertificateParams::new(["registry.example".to_owned()]).unwrap();
        params.not_after = date_time_ymd(expires_in, 1, 1);
        params.signed_by(&KeyPair::generate().unwrap(), &issuer).unwrap().der().clone()
    }

    #[test]
    fn a_certificate_needs_no_issuer_only_if_it_was_given_is_current_and_has_the_name() {
        check_given([4000, 2001, 4000].map(self_signed_ca));
        check_given([4000, 2001, 4000].map(issued_by_a_stranger));
    }

    #[test]
    fn a_refusal_names_its_true_cause_in_plain_words() {
        let mut params = CertificateParams::default();
        params.distinguished_name.push(rcgen::DnType::CommonName, "ca");
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let ca = rcgen::CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
        let issue = |name: &str, is_ca, expires_in| {
            let mut params = CertificateParams::new([name.to_owned()]).unwrap();
            (params.is_ca, params.not_after) = (is_ca, date_time_ymd(expires_in, 1, 1));
            params.signed_by(&KeyPair::generate().unwrap(), &ca).unwrap().der().clone()
        };
        let mut roots = RootCertStore::empty();
        roots.add(ca.der().clone()).unwrap();
        let (verifier, name) = (Verifier::new(roots, Vec::new()).unwrap(), "registry.example");
        for (certificate, words) in [
            (issue(name, IsCa::Ca(BasicConstraints::Unconstrained), 4000), "is marked as a CA"),
            (issue(name, IsCa::NoCa, 2001), "expired"),
            (issue("other.example", IsCa::NoCa, 4000), "not valid for name"),
            (self_signed_ca(4000), "unknown CA"),
            (issued_by_a_stranger(4000), "unknown CA"),
            (CertificateDer::from(vec![0]), "is malformed"),
        ] {
            let verdict =
                verifier.verify_server_cert(&certificate, &[], &name.try_into().unwrap(), &[], UnixTime::now());
            let Err(Error::InvalidCertificate(fault)) = verdict else { panic!("{words}: {verdict:?}") };
            assert!(explain(&fault).contains(words), "{words}: {}", explain(&fault));
        }
    }

    fn check_given([given, expired, stranger]: [CertificateDer<'static>; 3]) {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates([given.clone(), expired.clone()]);
        let verifier = Verifier::new(roots, vec![given.clone(), expired.clone()]).unwrap();
        let accepts = |(certificate, name): (_, &str)| {
            verifier.verify_server_cert(certificate, &[], &name.try_into().unwrap(), &[], UnixTime::now()).is_ok()
        };
        let name = "registry.example";
        let cases = [(&given, name), (&given, "other.example"), (&expired, name), (&stranger, name)];
        assert_eq!(cases.map(accepts), [true, false, false, false]);
    }
}
