//! Fetches an artifact's signatures and verifies them, within limits that keep one tenant from stalling another.

use gatefold_bitstream::registry::Reference;
use gatefold_signature::{Signer, Verification};

use super::signatures::{Outcome, add_signers};
use crate::{
    api::{
        pull_secrets::Failure,
        registries::{Place, Registries},
    },
    blocking,
    fair::{Shares, Slots},
};

/// A tenant decides how many signatures its artifact has, and how often they are looked at.
const MAX_VERIFICATIONS: usize = 2;
/// For one namespace. Each holds up to 8 MiB of signatures.
const MAX_LOOKUPS: usize = 2;

pub struct Verifier {
    registries: Registries,
    lookups: Shares,
    verifications: Slots,
}

impl Verifier {
    pub fn new(registries: Registries) -> Self {
        Self { registries, lookups: Shares::default(), verifications: Slots::new(MAX_VERIFICATIONS) }
    }

    /// A mirror may lack some of an artifact's signatures, so the places are asked until every signer is found.
    pub async fn verify(&self, namespace: &str, image: &Reference, places: &[Place], signers: Vec<Signer>) -> Outcome {
        let manifest = image.digest().ok_or_else(|| Failure::new("Invalid", format!("{image} names no manifest")))?;
        let _share = self.lookups.acquire(namespace, MAX_LOOKUPS).await;
        let mut seen = Vec::new();
        let mut total = Verification::default();
        let mut last_failure = None;
        for place in places {
            let mut signatures = match self.registries.connect(place)?.signatures(&place.reference, manifest).await {
                Ok(signatures) => signatures,
                Err(error) => {
                    last_failure = Some(error);
                    continue;
                }
            };
            last_failure = None;
            signatures.retain(|signature| !seen.contains(signature));
            seen.extend(signatures.iter().cloned());

            let _slot = self.verifications.acquire(namespace).await;
            let wanted = signers.clone();
            let found = blocking::run(move || gatefold_signature::verify(manifest, &signatures, &wanted)).await;
            add_signers(&mut total.signed_by, &found.signed_by);
            total.rejections.extend(found.rejections);
            if signers.iter().all(|signer| total.signed_by.iter().any(|id| id == signer.id())) {
                break;
            }
        }
        match last_failure {
            // The artifact's own registry is asked last. Its outage must not read as "unsigned".
            Some(error) if total.signed_by.is_empty() => Err(error.into()),
            _ => Ok(total),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::net::SocketAddr;

    use base64::{Engine, prelude::BASE64_STANDARD};
    use futures::{FutureExt, future::select_all};
    use gatefold_bitstream::registry::Access;
    use gatefold_model::id::Digest;
    use rcgen::{KeyPair, SigningKey};
    use serde_json::json;
    use tokio::{
        io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
        net::TcpListener,
    };

    use super::*;

    const MANIFEST: Digest = Digest([7; 32]);

    async fn listen() -> (TcpListener, SocketAddr) {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        (listener, address)
    }

    /// A registry that answers each request line with a status and a body.
    async fn serve(answer: impl Fn(&str) -> (u16, String) + Send + 'static) -> SocketAddr {
        let (listener, address) = listen().await;
        tokio::spawn(async move {
            loop {
                let mut stream = BufReader::new(listener.accept().await.unwrap().0);
                let mut request = String::new();
                while stream.read_line(&mut request).await.unwrap() > "\r\n".len() {}
                let (status, body) = answer(&request);
                let head = format!("HTTP/1.1 {status} \r\nconnection: close\r\ncontent-length: {}", body.len());
                stream.write_all(format!("{head}\r\n\r\n{body}").as_bytes()).await.unwrap();
            }
        });
        address
    }

    fn payload() -> String {
        let image = json!({"docker-manifest-digest": MANIFEST});
        json!({"critical": {"type": "cosign container image signature", "image": image}}).to_string()
    }

    fn sign(key: &KeyPair) -> String {
        BASE64_STANDARD.encode(key.sign(payload().as_bytes()).unwrap())
    }

    async fn registry_with(signatures: &[&String]) -> SocketAddr {
        let layer = |signature| {
            json!({
                "mediaType": "application/vnd.dev.cosign.simplesigning.v1+json",
                "digest": Digest([8; 32]),
                "size": payload().len(),
                "annotations": {"dev.cosignproject.cosign/signature": signature},
            })
        };
        let manifest = json!({"layers": Vec::from_iter(signatures.iter().map(layer))}).to_string();
        serve(move |request| match request {
            _ if request.contains(".sig ") => (200, manifest.clone()),
            _ if request.contains("/blobs/") => (200, payload()),
            _ => (404, String::new()),
        })
        .await
    }

    async fn verify(verifier: &Verifier, namespace: &str, addresses: &[SocketAddr], keys: &[&KeyPair]) -> Outcome {
        let place = |address| Place {
            reference: format!("{address}/design@{MANIFEST}").parse().unwrap(),
            access: Access { plain_http: true, ..Access::default() },
        };
        let places = Vec::from_iter(addresses.iter().map(place));
        let signers = Vec::from_iter(keys.iter().map(|key| json!({"publicKey": key.public_key_pem()})));
        let spec = serde_json::from_value(json!({"namespaceSelector": {}, "signers": signers})).unwrap();
        let signers = gatefold_signature::signers_of(&spec).into_iter().map(Result::unwrap).collect();
        verifier.verify(namespace, &places[0].reference, &places, signers).await
    }

    #[tokio::test]
    async fn the_signatures_of_all_places_add_up_and_each_counts_once() {
        let keys = [(); 3].map(|()| KeyPair::generate().unwrap());
        let [first, second, strangers] = keys.each_ref().map(sign);
        let mirror = registry_with(&[&first, &strangers]).await;
        let origin = registry_with(&[&first, &strangers, &second]).await;
        let verifier = Verifier::new(Registries::default());
        let found = verify(&verifier, "team", &[mirror, origin], &[&keys[0], &keys[1]]).await.unwrap();
        assert_eq!((found.signed_by.len(), found.rejections.len()), (2, 1), "{found:?}");
    }

    #[tokio::test]
    async fn an_outage_never_reads_as_unsigned_and_takes_no_signer_away() {
        let keys = [(); 2].map(|()| KeyPair::generate().unwrap());
        let (signed, unsigned) = (registry_with(&[&sign(&keys[0])]).await, registry_with(&[]).await);
        let broken = serve(|_| (500, String::new())).await;
        let verifier = Verifier::new(Registries::default());
        for (places, expected) in [
            ([unsigned, broken], Err("Unreachable")),
            ([signed, broken], Ok(1)),
            ([broken, signed], Ok(1)),
            ([broken, unsigned], Ok(0)),
        ] {
            let outcome = verify(&verifier, "team", &places, &[&keys[0], &keys[1]]).await;
            assert_eq!(outcome.map(|it| it.signed_by.len()).map_err(|it| it.reason), expected);
        }
    }

    #[tokio::test]
    async fn a_registry_that_hangs_holds_up_only_its_own_namespace() {
        let verifier = Verifier::new(Registries::default());
        let (silent, address) = listen().await;
        let places = [address];
        let lookups = [(); MAX_LOOKUPS + 1].map(|()| verify(&verifier, "slow", &places, &[]).boxed());
        let mut connections = Vec::new();
        let neighbour = async {
            for _ in 0..MAX_LOOKUPS {
                connections.push(silent.accept().await.unwrap());
            }
            verify(&verifier, "neighbour", &[registry_with(&[]).await], &[]).await
        };
        tokio::select! {
            (outcome, ..) = select_all(lookups) => panic!("a lookup that should hang has ended: {outcome:?}"),
            outcome = neighbour => assert_eq!(outcome, Ok(Verification::default())),
        }
        assert!(silent.accept().now_or_never().is_none(), "the namespace has more lookups than its share");
    }
}
