//! Redacts an API key that a provider echoes, so that it reaches neither a client nor the cache.

use bytes::Bytes;
use memchr::memmem::Finder;

/// A shorter key, such as a placeholder, would match ordinary text.
pub const MIN_KEY_BYTES: usize = 8;
/// The length of `\u002f` and of `&#x2f;`.
const MAX_ESCAPE_BYTES: usize = 6;

/// Overwrites each byte of a key with `x`, so `Content-Length` remains valid.
pub struct Redactor(Vec<KeyPattern>);

/// Matches a key in which each symbol may have a URL, JSON or HTML escape.
struct KeyPattern {
    /// Finds the key's leading alphanumeric run, which no encoder changes.
    prefix: Finder<'static>,
    /// The encodings of each alphanumeric run and each symbol, longest first.
    tokens: Vec<Vec<Vec<u8>>>,
    max_length: usize,
}

enum MatchResult {
    /// The text starts with the key, whose encoding has this length.
    Full(usize),
    /// The text ends inside the key.
    Partial,
    Mismatch,
}

impl Redactor {
    pub fn new(keys: impl IntoIterator<Item: AsRef<str>>) -> Self {
        let mut patterns = Vec::new();
        for key in keys {
            let key = key.as_ref().trim_matches(|c: char| !c.is_ascii_alphanumeric());
            if key.len() >= MIN_KEY_BYTES {
                patterns.push(KeyPattern::new(key.as_bytes(), list_encodings));
                // The first pattern could misread these symbols as the start of an escape.
                if key.contains(['%', '\\', '&']) {
                    patterns.push(KeyPattern::new(key.as_bytes(), |symbol| vec![vec![symbol]]));
                }
            }
        }
        Self(patterns)
    }

    /// Returns a redacted copy, or `None` if `bytes` contains no key.
    pub fn redact_keys(&self, bytes: &[u8]) -> Option<Bytes> {
        let mut redacted: Option<Vec<u8>> = None;
        for pattern in &self.0 {
            let mut offset = 0;
            while let Some(start) = pattern.prefix.find(&bytes[offset..]).map(|i| offset + i) {
                offset = start + 1;
                if let MatchResult::Full(length) = pattern.match_start(&bytes[start..]) {
                    offset = start + length;
                    redacted.get_or_insert_with(|| bytes.to_vec())[start..offset].fill(b'x');
                }
            }
        }
        redacted.map(Bytes::from)
    }

    /// Returns the length of the longest suffix of `bytes` that the next chunk may extend to a key.
    pub fn measure_partial_key(&self, bytes: &[u8]) -> usize {
        let lengths = self.0.iter().filter_map(|pattern| {
            let tail = &bytes[bytes.len().saturating_sub(pattern.max_length)..];
            memchr::memchr_iter(pattern.prefix.needle()[0], tail)
                .find(|&start| matches!(pattern.match_start(&tail[start..]), MatchResult::Partial))
                .map(|start| tail.len() - start)
        });
        lengths.max().unwrap_or(0)
    }
}

impl KeyPattern {
    fn new(key: &[u8], encode_symbol: fn(u8) -> Vec<Vec<u8>>) -> Self {
        let runs = key.chunk_by(|a, b| a.is_ascii_alphanumeric() && b.is_ascii_alphanumeric());
        let tokens = Vec::from_iter(runs.map(|run| match run {
            [symbol] if !symbol.is_ascii_alphanumeric() => encode_symbol(*symbol),
            _ => vec![run.to_vec()],
        }));
        let prefix = Finder::new(&tokens[0][0]).into_owned();
        Self { prefix, tokens, max_length: key.len() * MAX_ESCAPE_BYTES }
    }

    fn match_start(&self, text: &[u8]) -> MatchResult {
        let mut rest = text;
        for encodings in &self.tokens {
            let matches = |encoding: &&Vec<u8>| {
                encoding.iter().zip(rest).all(|(left, right)| left.eq_ignore_ascii_case(right))
            };
            let Some(encoding) = encodings.iter().find(matches) else {
                return MatchResult::Mismatch;
            };
            let Some(after) = rest.get(encoding.len()..) else { return MatchResult::Partial };
            rest = after;
        }
        MatchResult::Full(text.len() - rest.len())
    }
}

fn list_encodings(symbol: u8) -> Vec<Vec<u8>> {
    let escapes = [
        format!("\\u{symbol:04x}"),
        format!("&#x{symbol:02x};"),
        format!("&#{symbol};"),
        // A URL that is nested in another URL is percent-encoded twice.
        format!("%25{symbol:02x}"),
        format!("%{symbol:02x}"),
    ];
    let encodings = escapes.into_iter().map(String::into_bytes);
    // A form decoder turns `+` into a space.
    let space = (symbol == b'+').then(|| vec![b' ']);
    encodings.chain([vec![b'\\', symbol], vec![symbol]]).chain(space).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn key_is_redacted_in_any_encoding_and_at_any_chunk_boundary() {
        let redactor = Redactor::new(["ab/cd+ef-gh", "50%25\\\\percent"]);
        let redact = |bytes: &[u8]| redactor.redact_keys(bytes).map_or(bytes.to_vec(), Vec::from);
        for encoded in [
            "ab/cd+ef-gh",
            "ab%2Fcd%2Bef-gh",
            "ab/cd%2bef%2Dgh",
            "ab%252Fcd%252Bef-gh",
            r"ab\/cd\u002Bef-gh",
            "ab&#x2F;cd&#43;ef-gh",
            "ab/cd ef-gh",
            "50%25\\\\percent",
        ] {
            let text = format!("aab?k={encoded}&ab/cd");
            for boundary in 0..=text.len() {
                let mut sent = redact(&text.as_bytes()[..boundary]);
                let withheld = sent.split_off(boundary - redactor.measure_partial_key(&sent));
                sent.extend(redact(&[&withheld, &text.as_bytes()[boundary..]].concat()));
                let expected = format!("aab?k={}&ab/cd", "x".repeat(encoded.len()));
                assert_eq!(String::from_utf8(sent).unwrap(), expected, "{encoded} at {boundary}");
            }
        }
    }

    #[test]
    fn short_keys_and_surrounding_symbols_are_not_redacted() {
        let redactor = Redactor::new(["1234567", "--abcdefgh=="]);
        assert_eq!(redactor.redact_keys(b"1234567 abcdefg"), None);
        assert_eq!(redactor.redact_keys(b"--abcdefgh==").unwrap(), "--xxxxxxxx==");
    }

    #[test]
    fn only_a_possible_start_of_a_key_is_withheld() {
        let redactor = Redactor::new(["abc/defgh"]);
        for (text, expected) in [("", 0), ("abc!", 0), ("..ab", 2), ("..abc%2", 5)] {
            assert_eq!(redactor.measure_partial_key(text.as_bytes()), expected, "{text}");
        }
    }
}
