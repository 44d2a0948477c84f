use serde_json::json;

use super::{
    fake::{Answer, Server, answer, plain},
    *,
};

const FILE: &[u8] = b"bitstream";
const BASIC: &str = "authorization: Basic bWU6aHVudGVyMg==";

fn registry(username: Option<&str>) -> Registry {
    let credential = username.map(|username| Credential { username: username.into(), password: "hunter2".into() });
    Registry::new(Access { credential, ..plain() }).unwrap()
}

fn manifest() -> Vec<u8> {
    manifest::build(manifest::digest(FILE), FILE.len() as u64, "a.gbs")
}

/// Also checks that the file is there after a success, and only then.
async fn download(registry: &Registry, server: &Server, size: usize) -> Result<(), Error> {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("file");
    let result = registry.download(&server.reference(), manifest::digest(FILE), size as u64, &path).await;
    assert_eq!(std::fs::read(path).ok().as_deref(), result.is_ok().then_some(FILE));
    result
}

#[track_caller]
fn assert_fails<T: fmt::Debug>(result: Result<T, Error>, reason: &str, cause: &str) {
    let error = result.unwrap_err();
    assert!(error.reason() == reason && error.to_string().contains(cause), "{error:?}");
}

#[tokio::test]
async fn a_tag_resolves_to_the_digests_of_its_manifest_and_its_file() {
    let server = Server::start(|_| answer(200, &[], &manifest())).await;
    let artifact = registry(None).resolve(&server.reference()).await.unwrap();
    assert_eq!(artifact.pinned.to_string(), format!("{}/fpga/nlb@{}", server.address, manifest::digest(&manifest())));
    assert_eq!((artifact.digest, artifact.size), (manifest::digest(FILE), 9));
    assert_eq!(registry(None).resolve(&artifact.pinned).await.unwrap(), artifact);
    assert_fails(registry(None).resolve(&artifact.pinned.pin(Digest([0; 32]))).await, "Invalid", "does not match");
}

#[tokio::test]
async fn an_oversized_manifest_is_refused() {
    let server = Server::start(|_| answer(200, &[], &vec![b' '; MAX_MANIFEST_BYTES + 1])).await;
    assert_fails(registry(None).resolve(&server.reference()).await, "Invalid", "over the limit of 256 KiB");
}

#[tokio::test]
async fn a_bad_download_leaves_no_file() {
    for (reply, reason, cause) in [
        ("content-length: 9\r\n\r\nbits", "Unreachable", "was cut short"),
        ("\r\nbits", "Unreachable", "cut short at 4 of 9 bytes"),
        ("\r\nbitstream and more", "Invalid", "more than the layer's 9 bytes"),
        ("\r\nBITSTREAM", "Invalid", "does not match its digest"),
    ] {
        let server = Server::start(move |_| Answer::Close(format!("HTTP/1.1 200 OK\r\n{reply}").into())).await;
        assert_fails(download(&registry(None), &server, 9).await, reason, cause);
    }
}

#[tokio::test]
async fn silence_and_a_trickle_both_end_a_download() {
    const HEAD: &[u8] = b"HTTP/1.1 200 OK\r\n\r\n";
    let mut registry = registry(None);
    registry.transport.stall_timeout = Duration::from_secs(1);
    let silent = Server::start(|_| Answer::Hang(vec![])).await;
    let stalled = Server::start(|_| Answer::Hang(HEAD.into())).await;
    let slow = Server::start(|_| Answer::Trickle(HEAD.into())).await;
    let get = |server| download(&registry, server, 1 << 20);
    let (silent, stalled, slow) = tokio::join!(get(&silent), get(&stalled), get(&slow));
    assert_fails(silent, "Unreachable", "gave no answer in 1s");
    assert_fails(stalled, "Unreachable", "stalled");
    assert_fails(slow, "Unreachable", "stalled");
}

#[tokio::test]
async fn a_status_decides_the_reason_and_only_a_short_registry_error_is_quoted() {
    let error = |message: &str| json!({"errors": [{"code": "CODE", "message": message}]}).to_string();
    for (status, body, reason, ending) in [
        (404, error("manifest\n unknown"), "NotFound", "404 Not Found (manifest unknown)".into()),
        (403, error("hunter2 is wrong"), "Unauthorized", "403 Forbidden to the login given".into()),
        (400, error(&"x".repeat(999)), "Invalid", format!("({})", "x".repeat(120))),
        (429, String::new(), "Unreachable", "429 Too Many Requests".into()),
        (500, "a private page".into(), "Unreachable", "500 Internal Server Error".into()),
    ] {
        let server = Server::start(move |_| answer(status, &[], body.as_bytes())).await;
        let error = registry(Some("me")).resolve(&server.reference()).await.unwrap_err();
        assert!(error.reason() == reason && error.to_string().ends_with(&ending), "{error:?}");
    }
}

#[tokio::test]
async fn a_login_is_exchanged_for_a_token_of_the_repository() {
    let issuer = Server::start(|_| answer(200, &[], br#"{"access_token": "pass"}"#)).await;
    let challenge = format!(r#"www-authenticate: Bearer realm="http://{}/token",service="a,b""#, issuer.address);
    let server = Server::start(move |request| match request.contains("authorization: Bearer pass") {
        true => answer(200, &[], FILE),
        false => answer(401, &[&challenge], b""),
    })
    .await;
    for username in [None, Some("me"), Some("<token>")] {
        download(&registry(username), &server, 9).await.unwrap();
    }
    let requests = issuer.requests();
    assert!(requests.iter().all(|request| request.contains("scope=repository%3Afpga%2Fnlb%3Apull&service=a%2Cb")));
    assert!(!requests[0].contains("authorization") && requests[1].contains(BASIC));
    assert!(requests[2].starts_with("POST /token ") && requests[2].ends_with("refresh_token=hunter2"));
}

#[tokio::test]
async fn a_login_does_not_follow_a_redirect_even_if_asked() {
    let storage = Server::start(|request| match request.starts_with("GET /open") {
        true => answer(200, &[], FILE),
        false => answer(401, &[r#"www-authenticate: Basic realm="storage""#], b""),
    })
    .await;
    for (path, succeeds) in [("open", true), ("closed", false)] {
        let location = format!("location: http://{}/{path}?signature=hunter2", storage.address);
        let server = Server::start(move |request| match request.contains(BASIC) {
            true => answer(307, &[&location], b""),
            false => answer(401, &[r#"www-authenticate: Basic realm="registry""#], b""),
        })
        .await;
        let result = download(&registry(Some("me")), &server, 9).await;
        assert!(result.is_ok() == succeeds && !format!("{result:?}").contains("hunter2"), "{result:?}");
    }
    assert_eq!(storage.requests().iter().map(|it| it.contains("authorization")).collect::<Vec<_>>(), [false; 2]);
}

#[tokio::test]
async fn redirects_end() {
    let server = Server::start(|_| answer(302, &["location: /again"], b"")).await;
    assert_fails(download(&registry(None), &server, 9).await, "Unreachable", "redirects more than 5 times");
}

#[tokio::test]
async fn plain_http_is_never_used_unasked() {
    let server = Server::start(|_| answer(200, &[], FILE)).await;
    let request = Request::new(Method::GET, format!("http://{}/", server.address).parse().unwrap());
    let result = Transport::new(None, false).unwrap().send(&request, None).await;
    assert_fails(result.map(drop), "Invalid", "does not use HTTPS");
    assert!(server.requests().is_empty());
}

#[test]
fn a_ca_must_be_a_certificate() {
    let result = Registry::new(Access { ca_pem: Some(b"text".into()), ..Access::default() });
    assert_fails(result.map(drop), "Invalid", "not a certificate");
}
