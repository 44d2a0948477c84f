//! The URL of a server or a proxy.

use std::fmt;

use anyhow::{Context, Result, ensure};
use percent_encoding::percent_decode_str;
use url::{Position, Url};

const SOCKS_PORT: u16 = 1080;

/// It prints without its login.
pub struct Address {
    pub scheme: String,
    /// An IPv6 address has no brackets.
    pub host: String,
    pub port: u16,
    /// A username and a password.
    pub login: Option<[Vec<u8>; 2]>,
    /// Without a final slash.
    pub path: String,
    /// The host and any port, as a URL has them.
    authority: String,
}

impl Address {
    /// Without a scheme it is `http`. An error calls the address `what`, and quotes none of it.
    pub fn parse(what: &str, text: &str, schemes: &[&str]) -> Result<Self> {
        let invalid = || {
            format!("{what} is not a valid URL. In a password, write / ? and # as %2F %3F and %23; in a path, @ as %40")
        };
        let text = if text.contains("://") { text.to_owned() } else { format!("http://{}", text.trim()) };
        let url = Url::parse(&text).ok().with_context(invalid)?;
        ensure!(schemes.contains(&url.scheme()), "the scheme of {what} must be one of {}", schemes.join(", "));
        // The start of such a login would be taken for the host or the port, and be printed.
        ensure!(!url[Position::BeforePath..].contains('@'), invalid());
        let login = [url.username(), url.password().unwrap_or_default()].map(|it| percent_decode_str(it).collect());
        Ok(Self {
            scheme: url.scheme().to_owned(),
            host: url.host_str().with_context(invalid)?.trim_matches(['[', ']']).to_owned(),
            port: url.port_or_known_default().unwrap_or(SOCKS_PORT),
            login: (!url.username().is_empty() || url.password().is_some()).then_some(login),
            path: url.path().trim_end_matches('/').to_owned(),
            authority: url[Position::BeforeHost..Position::AfterPort].to_owned(),
        })
    }

    /// With the port even if it is the scheme's own.
    pub fn host_and_port(&self) -> String {
        let Self { host, port, .. } = self;
        if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
    }

    pub fn has_tls(&self) -> bool {
        self.scheme == "https"
    }

    pub fn is_socks(&self) -> bool {
        self.scheme.starts_with("socks")
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}://{}", self.scheme, self.authority)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Result<Address> {
        Address::parse("the proxy", text, &["http", "https", "socks5"])
    }

    #[test]
    fn each_scheme_has_its_port_and_a_login_is_decoded_and_never_printed() {
        for (text, shown, host, port) in [
            ("ann:a%2Fb@c@proxy.test", "http://proxy.test", "proxy.test", 80),
            ("HTTPS://ann:a%2Fb@c@[fd00::1]/", "https://[fd00::1]", "fd00::1", 443),
            ("socks5://ann:a%2Fb@c@proxy.test", "socks5://proxy.test", "proxy.test", 1080),
        ] {
            let address = parse(text).unwrap();
            assert_eq!((&*address.to_string(), &*address.host, address.port), (shown, host, port));
            assert_eq!(address.login, Some([b"ann".to_vec(), b"a/b@c".to_vec()]));
        }
    }

    #[test]
    fn a_url_that_is_refused_is_not_quoted() {
        for text in ["http://ann:4711/x@proxy.test", "http://ann:4711x#@proxy.test", "ftp://ann:4711@proxy.test"] {
            assert!(!format!("{:#}", parse(text).err().unwrap()).contains("4711"), "{text}");
        }
    }
}
