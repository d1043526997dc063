//! Parses text with `{name}` placeholders, for the gateway's routes and for `fetch`.

/// The dialect of a template, which determines what a brace outside a placeholder means.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum TemplateSyntax {
    /// A route's request. `{{` and `}}` escape a brace, and any other `{` starts a placeholder.
    Route,
    /// A URL or form of `fetch`. A literal `{`, `}` or `#` is an error.
    Url,
    /// A JSON body or a number of `fetch`. A brace that delimits no placeholder is literal.
    Json,
}

/// A parsed template. Its literals are not empty, and no two of them are adjacent.
pub type TemplateString = Vec<Segment>;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Segment {
    Literal(String),
    Placeholder(Placeholder),
}

/// `{name}` or `{name:format}`, with a trailing `?` if the value is optional.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Placeholder {
    pub name: String,
    /// The text after the colon, or empty. [`TemplateSyntax::Route`] allows only `number`.
    pub format: String,
    pub optional: bool,
    /// Whether the placeholder is between double quotes in a [`TemplateSyntax::Json`] template.
    pub in_json_string: bool,
}

/// Each message completes a sentence whose subject is the template.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum TemplateError {
    #[error("has a `{{` that starts no placeholder; write `{{name}}`, or `{{{{` for a brace")]
    InvalidPlaceholder,
    #[error("has a stray `{0}`; write a column as {{name}}, and the character as %{code:X}", code = u32::from(*.0))]
    ReservedCharacter(char),
}

/// Splits `text` into literals and placeholders.
pub fn parse_template(text: &str, syntax: TemplateSyntax) -> Result<TemplateString, TemplateError> {
    let mut segments = TemplateString::new();
    let (mut rest, mut in_json_string, mut is_escaped) = (text, false, false);
    while let Some(character) = rest.chars().next() {
        rest = &rest[character.len_utf8()..];
        if character == '{'
            && !is_escaped
            && let Some((content, after)) = split_placeholder(rest, syntax)?
        {
            segments.push(Segment::Placeholder(Placeholder::new(content, in_json_string)));
            rest = after;
            continue;
        }
        match (syntax, character) {
            (TemplateSyntax::Route, '{' | '}') => {
                rest = rest.strip_prefix(character).unwrap_or(rest);
            }
            (TemplateSyntax::Url, '{' | '}' | '#') => {
                return Err(TemplateError::ReservedCharacter(character));
            }
            (TemplateSyntax::Json, _) => {
                in_json_string ^= character == '"' && !is_escaped;
                is_escaped = character == '\\' && !is_escaped;
            }
            _ => {}
        }
        match segments.last_mut() {
            Some(Segment::Literal(literal)) => literal.push(character),
            _ => segments.push(Segment::Literal(character.into())),
        }
    }
    Ok(segments)
}

/// Splits the `text` after a `{` into the placeholder's content and the text after its `}`.
/// Returns `None` if the `{` is literal.
fn split_placeholder(
    text: &str,
    syntax: TemplateSyntax,
) -> Result<Option<(&str, &str)>, TemplateError> {
    let parts = text.split_once('}');
    if syntax != TemplateSyntax::Route {
        // In JSON, a `{` is followed by a quote, whitespace or a brace.
        return Ok(parts.filter(|(content, _)| {
            content.starts_with(|first: char| !first.is_whitespace())
                && !content.contains(['{', '"', '\'', '\\', '\n'])
        }));
    }
    match parts.map(|(content, after)| (content.trim(), after)) {
        _ if text.starts_with('{') => Ok(None),
        Some((content, after)) if is_route_placeholder(content) => Ok(Some((content, after))),
        _ => Err(TemplateError::InvalidPlaceholder),
    }
}

fn is_route_placeholder(content: &str) -> bool {
    let content = content.strip_suffix('?').unwrap_or(content);
    let name = content.strip_suffix(":number").unwrap_or(content);
    !name.is_empty() && name.chars().all(|c| c.is_alphanumeric() || "_-.".contains(c))
}

impl Placeholder {
    fn new(content: &str, in_json_string: bool) -> Self {
        let (name, format) = content.split_once(':').unwrap_or((content, ""));
        Self {
            name: name.trim_end_matches('?').trim().to_owned(),
            format: format.trim_end_matches('?').to_owned(),
            optional: name.ends_with('?') || format.ends_with('?'),
            in_json_string,
        }
    }

    pub fn is_number(&self) -> bool {
        self.format == "number"
    }
}

#[cfg(test)]
mod tests {
    use super::{TemplateSyntax::*, *};

    /// Renders each placeholder as `<name|format|flags>`.
    fn describe_template(text: &str, syntax: TemplateSyntax) -> Result<String, TemplateError> {
        let describe_segment = |segment| match segment {
            Segment::Literal(literal) => literal,
            Segment::Placeholder(Placeholder { name, format, optional, in_json_string }) => {
                let flags = ["?".repeat(optional.into()), "s".repeat(in_json_string.into())];
                format!("<{name}|{format}|{}>", flags.concat())
            }
        };
        Ok(parse_template(text, syntax)?.into_iter().map(describe_segment).collect())
    }

    #[test]
    fn each_syntax_parses_its_placeholders_and_literal_braces() {
        for (syntax, text, expected) in [
            (Route, "/a?q={q}&n={ n:number? }", "/a?q=<q||>&n=<n|number|?>"),
            (Route, "{{{é.b-c_d?}}} } #", "{<é.b-c_d||?>} } #"),
            (Route, "{{q}}", "{q}"),
            (Url, "/{Start Date?:%H:%M}/{b:text?}", "/<Start Date|%H:%M|?>/<b|text|?>"),
            (Url, r#""\{a}""#, r#""\<a||>""#),
            (Json, r#"{"a": "{x}", "b": {y}, "c": {}}"#, r#"{"a": "<x||s>", "b": <y||>, "c": {}}"#),
            (Json, r#"["\"{x}\\", {y}, "\{z}"]"#, r#"["\"<x||s>\\", <y||>, "\{z}"]"#),
            (Json, "{ a} {{b}}", "{ a} {<b||>}"),
        ] {
            assert_eq!(describe_template(text, syntax).as_deref(), Ok(expected), "{text}");
        }
    }

    #[test]
    fn adjacent_literals_are_merged() {
        assert_eq!(parse_template("a{{b", Route), Ok(vec![Segment::Literal("a{b".into())]));
        assert_eq!(parse_template("", Route), Ok(vec![]));
    }

    #[test]
    fn route_syntax_rejects_malformed_placeholders() {
        for text in ["{", "{}", "{a", "{a b}", "{a:text}", "{a:}", "{a?:number}", "{a??}"] {
            assert_eq!(parse_template(text, Route), Err(TemplateError::InvalidPlaceholder));
        }
    }

    #[test]
    fn url_syntax_rejects_reserved_characters() {
        for (text, character) in [("/{n", '{'), ("/{ n}", '{'), ("/n}", '}'), ("/#{n}", '#')] {
            assert_eq!(parse_template(text, Url), Err(TemplateError::ReservedCharacter(character)));
        }
        assert_eq!(
            TemplateError::ReservedCharacter('#').to_string(),
            "has a stray `#`; write a column as {name}, and the character as %23"
        );
    }
}
