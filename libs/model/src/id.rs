//! The identifiers of interfaces, functions and bitstream files.

use std::{borrow::Cow, fmt, str::FromStr};

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{kind} {value:?} must be {expected}")]
pub struct IdError {
    kind: &'static str,
    value: String,
    expected: &'static str,
}

impl IdError {
    fn new(kind: &'static str, value: &str, expected: &'static str) -> Self {
        Self { kind, value: crate::excerpt(value), expected }
    }
}

/// Up to `N` lowercase hex digits. Inline, because a table holds hundreds of thousands of them.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct Hex<const N: usize> {
    digits: [u8; N],
    len: u8,
}

impl<const N: usize> Hex<N> {
    const MIN_DIGITS: usize = 8;

    fn parse(text: impl Iterator<Item = u8>) -> Option<Self> {
        let (mut digits, mut len) = ([0; N], 0);
        for digit in text {
            *digits.get_mut(len)? = digit.is_ascii_hexdigit().then(|| digit.to_ascii_lowercase())?;
            len += 1;
        }
        (len >= Self::MIN_DIGITS).then_some(Self { digits, len: u8::try_from(len).ok()? })
    }

    fn as_str(&self) -> &str {
        std::str::from_utf8(&self.digits[..usize::from(self.len)]).unwrap_or_default()
    }
}

macro_rules! text_form {
    ($name:ident) => {
        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Display::fmt(self, f)
            }
        }

        impl serde::Serialize for $name {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        impl<'de> serde::Deserialize<'de> for $name {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                Cow::<str>::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
            }
        }

        impl schemars::JsonSchema for $name {
            fn inline_schema() -> bool {
                true
            }

            fn schema_name() -> Cow<'static, str> {
                stringify!($name).into()
            }

            fn json_schema(generator: &mut schemars::SchemaGenerator) -> schemars::Schema {
                String::json_schema(generator)
            }
        }
    };
}

macro_rules! hex_id {
    ($(#[$doc:meta])* $name:ident, $kind:literal, $digits:literal) => {
        $(#[$doc])*
        ///
        /// Parsing accepts capitals and hyphens. The text form is that of sysfs: lowercase, without hyphens.
        #[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name(Hex<$digits>);

        impl $name {
            pub fn as_str(&self) -> &str {
                self.0.as_str()
            }

            /// A card that has stopped answering reads as all ones.
            pub fn is_all_ones(&self) -> bool {
                self.as_str().bytes().all(|digit| digit == b'f')
            }
        }

        impl FromStr for $name {
            type Err = IdError;

            fn from_str(text: &str) -> Result<Self, IdError> {
                Hex::parse(text.bytes().filter(|byte| *byte != b'-'))
                    .map(Self)
                    .ok_or_else(|| IdError::new($kind, text, concat!("8 to ", $digits, " hexadecimal digits")))
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(self.as_str())
            }
        }

        text_form!($name);
    };
}

hex_id!(
    /// Names the static part of a card. A bitstream fits only the interface that it was built for.
    InterfaceId, "interface ID", 32
);
hex_id!(
    /// Names an accelerator function. The 40-digit form is the hash of an OpenCL image.
    AfuId, "AFU ID", 40
);

/// The SHA-256 of a whole bitstream file, written `sha256:<hex>`.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Digest(pub [u8; 32]);

impl Digest {
    pub fn hex(&self) -> String {
        hex::encode(self.0)
    }
}

impl FromStr for Digest {
    type Err = IdError;

    fn from_str(text: &str) -> Result<Self, IdError> {
        let mut bytes = [0; 32];
        text.strip_prefix("sha256:")
            .and_then(|digits| hex::decode_to_slice(digits, &mut bytes).ok())
            .ok_or_else(|| IdError::new("digest", text, "sha256: and 64 hexadecimal digits"))?;
        Ok(Self(bytes))
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "sha256:{}", self.hex())
    }
}

text_form!(Digest);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn capitals_and_hyphens_name_the_same_id() {
        let id: AfuId = "D8424DC4-A4A3-C413-F89E-433683F9040B".parse().unwrap();
        assert_eq!(id.as_str(), "d8424dc4a4a3c413f89e433683f9040b");
    }

    #[test]
    fn a_bad_id_is_named_with_what_was_expected() {
        for text in ["", "1234567", "0x12345678", "1234567é", &"a".repeat(33)] {
            let error = text.parse::<InterfaceId>().unwrap_err().to_string();
            assert_eq!(error, format!("interface ID {text:?} must be 8 to 32 hexadecimal digits"));
        }
        assert!("a".repeat(40).parse::<AfuId>().is_ok());
    }

    #[test]
    fn a_digest_round_trips() {
        let text = format!("sha256:{}", "0f".repeat(32));
        assert_eq!(text.parse::<Digest>().unwrap().to_string(), text);
        assert!("0f".repeat(32).parse::<Digest>().is_err());
        assert!("sha256:0f".parse::<Digest>().is_err());
    }
}
