//! A spelling that kubectl's YAML library takes, and the standard does not.

/// Each costs one more reading of the text.
const MAX_LONE_DASHES: usize = 32;

/// Calls `parse` again with each lone dash quoted that it stops at, as in `command: [cat, -]`. Only a parser can tell
/// such a dash from one within a string. `place` gives an error's line and column, counted from 1.
pub fn parse_with_lone_dashes<T, E>(
    text: &str,
    parse: impl Fn(&str) -> Result<T, E>,
    place: impl Fn(&E) -> Option<(u64, u64)>,
) -> Result<T, E> {
    let mut text = text.to_owned();
    for _ in 0..MAX_LONE_DASHES {
        let error = match parse(&text) {
            Ok(parsed) => return Ok(parsed),
            Err(error) => error,
        };
        let Some(dash) = place(&error).and_then(|(line, column)| lone_dash_at(&text, line, column)) else {
            return Err(error);
        };
        text.replace_range(dash..=dash, "'-'");
    }
    parse(&text)
}

/// The byte offset of that place, if it has a dash that ends its item.
fn lone_dash_at(text: &str, line: u64, column: u64) -> Option<usize> {
    let line_start: usize = text.split_inclusive('\n').take(line.checked_sub(1)? as usize).map(str::len).sum();
    let (within_line, _) = text[line_start..].char_indices().nth(column.checked_sub(1)? as usize)?;
    let offset = line_start + within_line;
    text[offset..].strip_prefix('-')?.starts_with([',', ']', '}']).then_some(offset)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_dash_is_found_by_characters_and_only_where_it_ends_an_item() {
        let found =
            [(2, 5), (2, 8), (2, 1), (3, 1), (0, 0)].map(|(line, column)| lone_dash_at("é\n[é, -, -x]", line, column));
        assert_eq!(found, [Some(8), None, None, None, None]);
    }
}
