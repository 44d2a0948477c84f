//! Kubernetes quantities, as counts of devices.

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum QuantityError {
    #[error("is not a quantity")]
    Malformed,
    #[error("is not a whole number")]
    Fraction,
    #[error("is negative")]
    Negative,
}

/// Reads any spelling of a whole number, such as `2`, `2000m`, `1k` or `0.2e1`. Huge ones give `u64::MAX`.
pub fn count(text: &str) -> Result<u64, QuantityError> {
    let text = text.trim();
    let unsigned = text.strip_prefix(['+', '-']).unwrap_or(text);
    let (number, suffix) =
        unsigned.split_at(unsigned.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(unsigned.len()));
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    if fraction.contains('.') || whole.len() + fraction.len() == 0 {
        return Err(QuantityError::Malformed);
    }
    let (power_of_ten, power_of_two) = scale(suffix).ok_or(QuantityError::Malformed)?;

    let fraction = fraction.trim_end_matches('0');
    let digits = whole.bytes().chain(fraction.bytes());
    let digits = digits.fold(0u128, |sum, digit| sum.saturating_mul(10).saturating_add(u128::from(digit - b'0')));
    if digits == 0 {
        return Ok(0);
    }
    if text.starts_with('-') {
        return Err(QuantityError::Negative);
    }
    let value = digits.saturating_mul(1 << power_of_two);
    let power = i64::from(power_of_ten) - i64::try_from(fraction.len()).unwrap_or(i64::MAX / 2);
    let factor = u32::try_from(power.unsigned_abs()).ok().and_then(|power| 10u128.checked_pow(power));
    let value = match factor {
        _ if power >= 0 => value.saturating_mul(factor.unwrap_or(u128::MAX)),
        Some(factor) if value % factor == 0 => value / factor,
        _ => return Err(QuantityError::Fraction),
    };
    Ok(u64::try_from(value).unwrap_or(u64::MAX))
}

/// The powers of ten and of two that a suffix stands for.
fn scale(suffix: &str) -> Option<(i32, u32)> {
    let position =
        |suffixes: &[&str]| (0u8..).zip(suffixes).find(|(_, known)| **known == suffix).map(|(index, _)| index);
    if let Some(index) = position(&["n", "u", "m", "", "k", "M", "G", "T", "P", "E"]) {
        return Some((3 * i32::from(index) - 9, 0));
    }
    if let Some(index) = position(&["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"]) {
        return Some((0, 10 * u32::from(index) + 10));
    }
    Some((suffix.strip_prefix(['e', 'E'])?.parse().ok()?, 0))
}

#[cfg(test)]
mod tests {
    use super::{QuantityError::*, *};

    #[test]
    fn every_spelling_of_a_whole_number_is_read() {
        for (text, value) in [
            ("2", 2),
            ("+2", 2),
            ("2.0", 2),
            ("2.", 2),
            ("2000m", 2),
            ("0.2e1", 2),
            ("200E-2", 2),
            (".002k", 2),
            ("0.25Ki", 256),
            ("-0", 0),
            ("1E", 10u64.pow(18)),
            ("9e999999", u64::MAX),
            (&"9".repeat(100), u64::MAX),
        ] {
            assert_eq!(count(text), Ok(value), "{text}");
        }
    }

    #[test]
    fn anything_else_is_told_apart() {
        for text in ["", "one", ".", "1..0", "1K", "1e", "--1", "1 1", "١"] {
            assert_eq!(count(text), Err(Malformed), "{text}");
        }
        for text in ["1.5", "500m", "1e-999999"] {
            assert_eq!(count(text), Err(Fraction), "{text}");
        }
        assert_eq!(count("-1"), Err(Negative));
    }
}
