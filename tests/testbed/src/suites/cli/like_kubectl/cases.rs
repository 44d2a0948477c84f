//! The table of kubeconfigs, flags and variables. It follows client-go's `clientcmd`, `transport` and `auth` packages.

use std::{fs, net::TcpListener};

use anyhow::{Result, ensure};
use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use serde_json::{Value, json};

use super::laptop::{Laptop, case};
use crate::{
    Testbed,
    expect::{fails_with, mentions},
    net,
    plugin::fpga,
    responder,
    wait::eventually,
};

const BOB: &str = "bob: get pods in default";
const BOB_IN_B: &str = "bob: get pods in team-b";
const CAT: &str = "cat: get pods in default";
const REJECTED: &str = "does not accept the credentials";

pub fn like_kubectl_it_finds_and_merges_kubeconfigs(bed: &Testbed) -> Result<()> {
    let laptop = Laptop::new(bed)?;
    let (ann, bob, server) = (&laptop.ann, &laptop.bob, laptop.server("127.0.0.1"));
    let yaml = format!(
        "clusters:\n- name: c\n  cluster:\n    server: {server}\n    certificate-authority: ../kube/ca.crt\n\
         users:\n- name: u\n  user:\n    token: {ann}\n\
         contexts:\n- name: x\n  context: {{cluster: c, user: u}}\ncurrent-context: x\n"
    );
    let own = |name, text: String| case(name).file("kube/config", text);
    let utf16 =
        Vec::from_iter(format!("\u{feff}{}", yaml.replace('\n', "\r\n")).encode_utf16().flat_map(u16::to_le_bytes));
    let ca = laptop.base64("kube/ca.crt")?;
    let bob_as_main = format!("users: [{{name: main, user: {{token: {bob}}}}}]");
    laptop.write("dotfiles/kube/config", &yaml)?;
    std::os::unix::fs::symlink("dotfiles/kube", laptop.path("linked"))?;
    laptop.compare([
        case("one file"),
        case("`..` after a link").variables("KUBECONFIG=linked/config"),
        own("a key beside an entry's body", yaml.replace("  context:", "  user: u\n  cluster: c\n  context:")),
        own("a lone dash", format!("{yaml}extensions: [{{name: a, extension: [-, a, -]}}]")),
        own("a namespace that cannot exist", yaml.replace("user: u}", "user: u, namespace: Team_A}")).seen("ann: get pods in Team_A"),
        case("contents for a name").flags(r#"--kubeconfig={"token":"hunter2"}"#).fails("is its contents"),
        case("contents in the variable").variables(format!("KUBECONFIG={{\"token\":\"hunter2{}\"}}", "x".repeat(300))).fails("is its contents"),
        case("the home folder's").variables("KUBECONFIG=").file(".kube/config", yaml.replace(ann, bob)).seen(BOB),
        case("a flag before the variable").flags("--kubeconfig=.kube/config").seen(BOB),
        case("missing, empty and repeated files").file("empty", "").variables("KUBECONFIG=:gone:empty:kube/config:kube/config:"),
        case("the first user of a name").file("first", &*bob_as_main).variables("KUBECONFIG=first:kube/config").seen(BOB),
        case("not the second").variables("KUBECONFIG=kube/config:first"),
        case("the first current context").file("first", "current-context: other").variables("KUBECONFIG=first:kube/config").seen(BOB_IN_B),
        case("an empty current context").file("first", "current-context: ''").variables("KUBECONFIG=first:kube/config"),
        case("a path beside its own file")
            .file("far/token", &**bob)
            .file("far/config", "users: [{name: main, user: {tokenFile: token}}]")
            .variables("KUBECONFIG=far/config:kube/config")
            .seen(BOB),
        own("no kind, and unknown fields", format!("{yaml}colour: blue\npreferences:\nextensions: [{{name: a, extension: 1}}]")),
        own("a repeated key", format!("current-context: gone\n{yaml}")),
        own("anchors", format!("base: &base {{cluster: c}}\n{}", yaml.replace("cluster: c,", "<<: *base,"))),
        own("a second document", format!("---\n{yaml}---\ncurrent-context: gone\n")),
        own("an entry without a body", yaml.replace("users:\n", "users:\n- name: bare\n- name: nothing\n  user:\n")),
        case("UTF-16 and CRLF").file("kube/config", utf16),
        case("empty and null fields").user(json!({"token": ann, "tokenFile": "", "exec": null, "as-groups": null})),
        case("base64 in lines").cluster(json!({"certificate-authority": "", "certificate-authority-data": format!("{}\n{}\n", &ca[..64], &ca[64..])})),
        case("no kubeconfig but flags").variables("KUBECONFIG=gone").flags(format!("-s {server} --certificate-authority kube/ca.crt --token {bob}")).seen(BOB),
        case("KUBERNETES_MASTER").cluster(json!({"server": ""})).variables(format!("KUBERNETES_MASTER={server}")),
        case("a missing --kubeconfig").flags("--kubeconfig=gone").fails("cannot use the kubeconfig gone"),
        own("bad YAML", "users:\n- user: {token: \"hunter2}".into()).fails("line 2 is not valid"),
        case("a wrong type").user(json!("hunter2")).fails("users[0].user has the wrong type"),
    ])
}

pub fn like_kubectl_it_takes_the_global_flags(bed: &Testbed) -> Result<()> {
    let laptop = Laptop::new(bed)?;
    let (bob, admin) = (&laptop.bob, json!({"token": laptop.admin_token}));
    // Ann may act as any user, and give that user nothing more.
    bed.kube.run(&["create", "clusterrole", "actor", "--verb=impersonate", "--resource=users"])?;
    let account = format!("--serviceaccount={}:ann", bed.kube.namespace);
    bed.kube.run(&["create", "clusterrolebinding", "actor", "--clusterrole=actor", &account])?;
    eventually("ann's right", || {
        bed.kube.run(&[
            "auth",
            "can-i",
            "impersonate",
            "users",
            "-A",
            &format!("--as=system:serviceaccount:{}:ann", bed.kube.namespace),
        ])
    })?;
    let silent = TcpListener::bind("127.0.0.1:0")?;
    let flags = |flags: &str| case(flags).flags(flags);
    let acting = |field: &str, value: Value| case(field).user(json!({"token": laptop.ann, "as": "cat", field: value}));
    let compared = laptop.compare([
        flags("--context other").seen(BOB_IN_B),
        flags("--context=other -n team-c").seen("bob: get pods in team-c"),
        flags("--context=gone --context=other -nteam-c --namespace=").seen(BOB_IN_B),
        flags("--context= --user= --kubeconfig= --as= --token= --server= --request-timeout="),
        flags("--user bob").seen(BOB),
        flags("--context dead --cluster main"),
        flags("--context gone").fails("no context \"gone\""),
        flags("--cluster gone").fails("no cluster \"gone\""),
        flags("--user gone").fails("no user \"gone\""),
        case("--token").flags(format!("--token {bob}")).seen(BOB),
        flags("--token -hunter2").fails(REJECTED),
        flags("--username ann --password hunter2").fails("both a token and a username"),
        flags("--request-timeout=0"),
        flags("--request-timeout=50"),
        flags("--request_timeout 1m.5s"),
        flags("--request-timeout=soon").fails("numbers with units"),
        case("a silent server")
            .flags(format!("--request-timeout=50ms -s https://{}", silent.local_addr()?))
            .fails("did not answer within 50ms"),
        flags("--cache-dir cache --disable-compression --log-flush-frequency=1s --profile none --profile-output p"),
        flags("-v 1 --v=2 --vmodule=a=1 --match-server-version=false --warnings-as-errors=true"),
        flags("--kuberc kuberc").file("kuberc", "apiVersion: kubectl.config.k8s.io/v1beta1\nkind: Preference"),
        flags("--as cat").user(admin).seen(CAT),
        flags("--as cat --as-group a").seen("ann: impersonate groups"),
        flags("--as cat --as-uid 7").seen("ann: impersonate uids"),
        flags("--as-group a").fails("needs a user"),
        acting("as", json!("cat")).seen(CAT),
        acting("as", json!("cat")).flags("--as-group a").seen("ann: impersonate groups"),
        acting("as-groups", json!(["a"])).flags("--as dan").seen("ann: impersonate groups"),
        acting("as-uid", json!("7")).seen("ann: impersonate uids"),
        acting("as-user-extra", json!({"scopes": ["a"]})).seen("ann: impersonate userextras/scopes"),
    ]);
    bed.kube.run(&["delete", "clusterrole,clusterrolebinding", "actor"])?;
    compared
}

pub fn like_kubectl_it_proves_who_the_user_is(bed: &Testbed) -> Result<()> {
    let laptop = Laptop::new(bed)?;
    let (ann, bob) = (&laptop.ann, &laptop.bob);
    laptop.openssl("genrsa -traditional -out v1.key 2048")?;
    laptop.openssl("ecparam -name secp384r1 -genkey -out ec.key")?;
    laptop.openssl("genpkey -algorithm ed25519 -out ed.key")?;
    for (file, has_extensions) in [("v1", false), ("ec", true), ("ed", true)] {
        laptop.certify(file, "cat", has_extensions)?;
    }
    let (certificate, key) = (laptop.read("kube/v1.crt")?, laptop.read("kube/v1.key")?);
    laptop.write("kube/both.pem", format!("a note\n{key}{certificate}"))?;
    let pair = |certificate: &str, key: &str| json!({"client-certificate": certificate, "client-key": key});

    laptop.write("kube/bin/login", "#!/bin/sh\neval \"$1\" || exit 7\nprintf %s \"$ANSWER\"\n")?;
    let plugin = |version: &str, check: &str, status: Value| {
        let version = format!("client.authentication.k8s.io/{version}");
        let answer = json!({"apiVersion": version, "kind": "ExecCredential", "status": status}).to_string();
        let mut user = json!({"exec": {"apiVersion": version, "command": "./bin/login", "args": [check]}});
        user["exec"]["env"] = json!([{"name": "ANSWER", "value": answer}]);
        user
    };
    let login = |check: &str| plugin("v1beta1", check, json!({"token": bob}));
    let with = |mut user: Value, fields: Value| {
        fields.as_object().into_iter().flatten().for_each(|(field, value)| user["exec"][field] = value.clone());
        user
    };
    let told = |text: &str| format!("echo \"$KUBERNETES_EXEC_INFO\" | grep -qF '{text}'");
    let told_all =
        ["\"interactive\":false", "\"config\":{\"a\":1}", &laptop.base64("kube/ca.crt")?, &laptop.port].map(told);

    let tokens = json!({"access_token": "hunter2", "token_type": "Bearer", "refresh_token": "second", "id_token": bob});
    let issuer = responder::start("application/json", move |request| {
        ensure!(!String::from_utf8_lossy(&request.body).contains("revoked"), "hunter2 is revoked");
        let metadata =
            json!({"token_endpoint": format!("http://{}/token", request.header("host").unwrap_or_default())});
        Ok(if request.head.starts_with("POST") { &tokens } else { &metadata }.to_string().into())
    })?;
    let expired = format!("hunter2.{}.x", BASE64_URL_SAFE_NO_PAD.encode(r#"{"exp":1000}"#));
    let oidc = |token: &str, refresh: &str| {
        let config = json!({"idp-issuer-url": format!("http://{issuer}"), "client-id": "a", "id-token": token, "refresh-token": refresh});
        json!({"auth-provider": {"name": "oidc", "config": config}})
    };
    laptop.compare([
        case("a token file").file("kube/token", format!("{bob}\n")).user(json!({"tokenFile": "token"})).seen(BOB),
        case("a token file before a token").user(json!({"token": ann, "tokenFile": "token"})).seen(BOB),
        case("and before a flag's token").user(json!({"tokenFile": "token"})).flags(format!("--token={ann}")).seen(BOB),
        case("a token for a missing file").user(json!({"token": ann, "tokenFile": "gone"})),
        case("a missing token file").user(json!({"tokenFile": "gone"})).fails("cannot read the tokenFile"),
        case("a token for its file's name").user(json!({"tokenFile": "sha256~hunter2"})).fails("cannot read the tokenFile"),
        case("a wrong token").user(json!({"token": "hunter2"})).fails(REJECTED),
        case("a token of two lines").user(json!({"token": "hunter2\nx"})).fails("control character"),
        case("a password, which this server ignores").user(json!({"username": "ann", "password": "hunter2"})).seen("anonymous: get pods in default"),
        case("X.509 version 1, and PKCS #1").user(pair("v1.crt", "v1.key")).seen(CAT),
        case("P-384 after its parameters").user(pair("ec.crt", "ec.key")).seen(CAT),
        case("a key under another label")
            .file("kube/relabelled.key", laptop.read("kube/ed.key")?.replace("PRIVATE", "EC PRIVATE"))
            .user(pair("ed.crt", "relabelled.key"))
            .seen(CAT),
        case("Ed25519").user(pair("ed.crt", "ed.key")).seen(CAT),
        case("one file for both").user(pair("both.pem", "both.pem")).seen(CAT),
        case("as data").user(json!({"client-certificate-data": laptop.base64("kube/v1.crt")?, "client-key-data": laptop.base64("kube/v1.key")?})).seen(CAT),
        case("as flags").flags("--client-certificate kube/ec.crt --client-key kube/ec.key").seen(CAT),
        case("another's key").user(pair("ec.crt", "ed.key")).fails("is not the certificate's"),
        case("no key").user(pair("ec.crt", "")).fails("needs its client-key"),
        case("a key for a path").user(pair("v1.crt", &key)).fails("must name a file"),
        case("a plugin").user(login("true")).seen(BOB),
        case("a plugin's token that never expires")
            .user(plugin("v1beta1", "true", json!({"token": bob, "expirationTimestamp": "9999-12-31T23:59:59Z"})))
            .seen(BOB),
        case("a plugin on PATH")
            .user(with(login("true"), json!({"command": "sh", "args": ["-c", "echo \"$ANSWER\""]})))
            .seen(BOB),
        case("a plugin's certificate")
            .user(with(plugin("v1", "true", json!({"clientCertificateData": certificate, "clientKeyData": key})), json!({"interactiveMode": "Never"})))
            .seen(CAT),
        case("a plugin is told of the cluster")
            .cluster(json!({"extensions": [{"name": "client.authentication.k8s.io/exec", "extension": {"a": 1}}]}))
            .user(with(login(&told_all.join(" && ")), json!({"provideClusterInfo": true})))
            .seen(BOB),
        case("a flag's token before a plugin").user(login("false")).flags(format!("--token={ann}")),
        case("a plugin that fails").user(login("echo hunter2; false")).fails("exit status: 7"),
        case("a plugin that chatters").user(login("echo hunter2")).fails("is no ExecCredential"),
        case("a plugin without a terminal").user(with(login("true"), json!({"interactiveMode": "Always"}))).fails("needs a terminal"),
        case("a missing plugin").user(with(login("true"), json!({"command": "gone", "installHint": "Ask\nIT"}))).fails("not installed. Ask IT"),
        case("a removed provider").user(json!({"auth-provider": {"name": "gcp"}})).fails("credential plugin"),
        case("OIDC").user(oidc(ann, "revoked")),
        case("OIDC that cannot be renewed").user(oidc(&expired, "revoked")).fails("log in again"),
        case("OIDC that is renewed").user(oidc(&expired, "first")).seen(BOB),
    ])?;
    mentions(&laptop.read("kube/config")?, &["refresh-token: second"])
}

pub fn like_kubectl_it_trusts_and_reaches_a_server(bed: &Testbed) -> Result<()> {
    let laptop = Laptop::new(bed)?;
    laptop.openssl("req -x509 -newkey ed25519 -nodes -subj /CN=stranger -keyout stranger.key -out stranger.crt")?;
    let bundle = format!("{}a note\n{}", laptop.read("kube/stranger.crt")?, laptop.read("kube/ca.crt")?);
    let ca = |file: &str| json!({"certificate-authority": file});
    let (proxy, port) = (laptop.proxy.address, &laptop.port);
    let login = "ann:hunter2%2F@";
    let through = |url: String| case(&url).cluster(json!({"proxy-url": url}));
    // This address is this machine's too, but unlike loopback it goes through a proxy.
    let far = json!({"server": laptop.server("0.0.0.0"), "tls-server-name": "localhost"});
    let with = |variables: String| case(&variables).cluster(far.clone()).variables(variables);
    let named = laptop.server("kubernetes.default.svc");

    // `kubectl proxy` passes on any token that it is sent, and has the administrator's otherwise.
    let plain = net::free_address()?;
    let flags =
        ["proxy", "--api-prefix=/k8s/c-1/", &format!("--port={}", plain.port()), "--kubeconfig", &bed.kube.kubeconfig];
    let relay = bed.sandbox.spawn("kubectl-proxy", "kubectl", &flags)?;
    relay.wait_for("kubectl proxy", || net::get(plain, "/k8s/c-1/version").map(drop))?;
    let unencrypted = |name, proxy_url: String| {
        let cluster = json!({"server": format!("http://{plain}/k8s/c-1/"), "proxy-url": proxy_url});
        case(name).cluster(cluster).flags("--as=cat").seen(CAT)
    };
    laptop.compare([
        case("a bundle").file("kube/bundle", bundle).cluster(ca("bundle")),
        case("the server's own certificate")
            .file("kube/own", fs::read(&bed.cluster.pki.certificate)?)
            .cluster(ca("own")),
        case("SSL_CERT_FILE").cluster(ca("")).variables("SSL_CERT_FILE=kube/ca.crt"),
        case("SSL_CERT_DIR")
            .file("roots/ca.pem", laptop.read("kube/ca.crt")?)
            .cluster(ca(""))
            .variables("SSL_CERT_DIR=roots"),
        case("another CA")
            .cluster(ca("stranger.crt"))
            .variables("SSL_CERT_FILE=kube/ca.crt")
            .fails("unknown authority"),
        case("a key for a CA").cluster(ca("stranger.key")).fails("not a certificate"),
        case("a flag's CA")
            .cluster(
                json!({"certificate-authority": "", "certificate-authority-data": laptop.base64("kube/stranger.crt")?}),
            )
            .flags("--certificate-authority=kube/ca.crt"),
        case("no check").cluster(json!({"certificate-authority": "", "insecure-skip-tls-verify": true})),
        case("no check, by a flag").cluster(ca("stranger.crt")).flags("--insecure-skip-tls-verify"),
        case("that flag, off")
            .cluster(ca("stranger.crt"))
            .flags("--insecure-skip-tls-verify=false")
            .fails("unknown authority"),
        case("a wrong name").flags("--tls-server-name=other.test").fails("not valid for name"),
        case("a flag's server drops the name")
            .cluster(json!({"tls-server-name": "other.test"}))
            .flags(format!("--server=https://localhost:{port}/")),
        case("no scheme means HTTP").flags(format!("--server={}", net::free_address()?)).fails("at http://127.0.0.1:"),
        case("a closed port").flags(format!("--server=https://ann:hunter2@{}", net::free_address()?)).fails("refused"),
        unencrypted("a path, and no token without TLS", String::new()),
        unencrypted("plain HTTP through a proxy", format!("http://{login}@{proxy}"))
            .proxied("GET 127.0.0.1 with login"),
        through(format!("http://{proxy}")).proxied("CONNECT 127.0.0.1"),
        through(format!("https://{login}@{proxy}/")).proxied("TLS CONNECT 127.0.0.1 with login"),
        through(format!("socks5://{proxy}")).variables("NO_PROXY=*").proxied("SOCKS 127.0.0.1"),
        case("SOCKS resolves the name")
            .cluster(json!({"server": named, "proxy-url": format!("socks5://{login}@{proxy}")}))
            .proxied("SOCKS kubernetes.default.svc with login"),
        through(format!("http://ann:hunter2@{proxy}")).fails("407 Proxy Authentication Required"),
        through(format!("socks5://ann:hunter2@{proxy}")).fails("refuses the login"),
        through(format!("ftp://ann:hunter2@{proxy}")).fails("the scheme of proxy-url"),
        through(format!("http://ann:hunter2/@{proxy}")).fails("proxy-url is not a valid URL"),
        through(format!("http://ann:hunter2@{}", net::free_address()?)).fails("through the proxy http://127.0.0.1"),
        case("loopback has no proxy").variables(format!("HTTPS_PROXY=http://{proxy}")),
        with(format!("HTTPS_PROXY=http://{login}@{proxy}")).proxied("CONNECT 0.0.0.0 with login"),
        with(format!("HTTPS_PROXY= https_proxy={proxy}")).proxied("CONNECT 0.0.0.0"),
        with(format!("HTTPS_PROXY=socks5h://{proxy} https_proxy={proxy}")).proxied("SOCKS 0.0.0.0"),
        with(format!("HTTP_PROXY={proxy} ALL_PROXY={proxy}")),
        with(format!("HTTPS_PROXY={proxy} NO_PROXY=other.test,0.0.0.0/8")),
        with(format!("HTTPS_PROXY={proxy} no_proxy=0.0.0.0:{port}")),
        with(format!("HTTPS_PROXY={proxy} NO_PROXY=0.0.0.0:1")).proxied("CONNECT 0.0.0.0"),
        with(format!("HTTPS_PROXY={proxy} NO_PROXY=.kubernetes.default.svc"))
            .cluster(json!({"server": named}))
            .proxied("CONNECT kubernetes.default.svc"),
    ])
}

pub fn like_kubectl_it_passes_on_warnings(bed: &Testbed) -> Result<()> {
    let patch = |operations: Value| {
        bed.kube.run(&["patch", "crd", "fpgaaliases.gatefold.dev", "--type=json", "--patch", &operations.to_string()])
    };
    let [flag, text] = ["/spec/versions/0/deprecated", "/spec/versions/0/deprecationWarning"];
    patch(json!([{"op": "add", "path": flag, "value": true}, {"op": "add", "path": text, "value": "say \"when\""}]))?;
    eventually("kubectl to fail on the warning", || {
        fails_with(bed.kube.run(&["get", "fpgaaliases", "--warnings-as-errors"]), &["say \"when\""])
    })?;
    let replies = [fpga(&bed.kube, "functions -v=6")?, fpga(&bed.kube, "functions --warnings-as-errors")?];
    patch(json!([{"op": "remove", "path": flag}, {"op": "remove", "path": text}]))?;
    replies[0].is(0, &["warning: say \"when\"\n", "request: GET https://", "200 OK"])?;
    replies[1].is(1, &["warning: say \"when\"\n", "--warnings-as-errors is set"])
}
