//! Turns a file into text, however an editor or a shell saved it, and makes text safe to show.

mod printable;
mod yaml;

use anyhow::{Result, anyhow, ensure};

pub use self::{printable::printable, yaml::parse_with_lone_dashes};

/// Takes UTF-8 and UTF-16, with or without a byte-order mark, and any line ending.
pub fn decode(bytes: &[u8]) -> Result<String> {
    // YAML and JSON start with ASCII, so a zero byte gives UTF-16 away.
    let text = match bytes {
        [0xff, 0xfe, 0, 0, ..] | [0, 0, ..] | [_, 0, 0, 0, ..] => {
            Err(anyhow!("it is UTF-32 or binary; save it as UTF-8"))
        }
        [0xff, 0xfe, ..] | [_, 0, ..] => utf16(bytes, u16::from_le_bytes),
        [0xfe, 0xff, ..] | [0, _, ..] => utf16(bytes, u16::from_be_bytes),
        _ => std::str::from_utf8(bytes).map(str::to_owned).map_err(|error| {
            let line = bytes[..error.valid_up_to()].split(|byte| *byte == b'\n').count();
            anyhow!("line {line} is not valid UTF-8; save the file as UTF-8")
        }),
    }?;
    // Files that were joined with `cat` have marks at the start of later lines too.
    let text = text.replace("\r\n", "\n").replace('\r', "\n").replace("\n\u{feff}", "\n");
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}

/// Points out a no-break space at or before a syntax error. Text from a web page has them, and they look like spaces.
pub fn hint(text: &str, error_line: u64) -> String {
    let found = (1..=error_line).zip(text.lines()).filter(|(_, line)| line.contains('\u{a0}')).last();
    found.map(|(line, _)| format!("; line {line} has a no-break space, which YAML takes as text")).unwrap_or_default()
}

fn utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> Result<String> {
    let (pairs, rest) = bytes.as_chunks();
    ensure!(rest.is_empty(), "it is UTF-16 and ends in the middle of a character");
    let mut text = String::with_capacity(pairs.len());
    for character in char::decode_utf16(pairs.iter().copied().map(unit)) {
        text.push(character.map_err(|_| anyhow!("line {} is not valid UTF-16", text.split('\n').count()))?);
    }
    Ok(text)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_common_encoding_gives_the_same_text() {
        for saved in ["a: é\nb: 1\n", "\u{feff}a: é\r\nb: 1\r\n", "a: é\r\u{feff}b: 1\r"] {
            let utf16 = |bytes: fn(u16) -> [u8; 2]| saved.encode_utf16().flat_map(bytes).collect::<Vec<_>>();
            for bytes in [saved.into(), utf16(u16::to_le_bytes), utf16(u16::to_be_bytes)] {
                assert_eq!(decode(&bytes).unwrap(), "a: é\nb: 1\n");
            }
        }
    }

    #[test]
    fn another_encoding_is_refused_with_the_line() {
        assert!(decode(b"a: 1\nb: \xe9\n").unwrap_err().to_string().starts_with("line 2 is not valid UTF-8"));
    }
}
