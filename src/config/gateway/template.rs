//! Parses the request template that a route uses for one of its providers.

use http::Method;
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use serde_json::Number;

use crate::config::{Node, Result, Value};
use crate::domain::{Segment, TemplateString, TemplateSyntax, parse_template};

pub const EXAMPLE_PATH: &str = "\"/search?q={address}\"";
/// The characters that are percent-encoded in a path or query, in addition to non-ASCII ones.
const ENCODED: &AsciiSet = &CONTROLS.add(b' ').add(b'"').add(b'#').add(b'<').add(b'>').add(b'`');

#[derive(Debug, Clone, PartialEq)]
pub struct Template {
    pub method: Method,
    pub path: TemplateString,
    /// One template for each `name=value` parameter.
    pub query: Vec<TemplateString>,
    pub body: Option<BodyTemplate>,
}

/// A JSON value with placeholders in its strings.
#[derive(Debug, Clone, PartialEq)]
pub enum BodyTemplate {
    Literal(serde_json::Value),
    String(TemplateString),
    Array(Vec<BodyTemplate>),
    Object(Vec<(String, BodyTemplate)>),
}

pub fn parse_request(node: &Node) -> Result<Template> {
    let mut target = node;
    if !matches!(node.value, Value::String(_)) {
        node.check_keys("path method body")?;
        target = node.require_key("path", EXAMPLE_PATH)?;
    }
    let text = target.as_str()?;
    target
        .ensure(text.starts_with('/'), "must start with `/`; it is appended to `upstream.url`")?;
    let mut parts = split_target(parse_segments(target, text)?);
    let body = node.parse_optional("body", |body| match body.value {
        Value::Table(_) | Value::Array(_) => parse_json(body),
        _ => Err(body.build_error("must be a table or an array, like `{ q = \"{address}\" }`")),
    })?;
    let method = if body.is_some() { Method::POST } else { Method::GET };
    let method =
        node.parse_or("method", method, |n| n.parse_choice(&[Method::GET, Method::POST]))?;
    node.ensure(method == Method::POST || body.is_none(), "is a GET with a `body`; use POST")?;
    Ok(Template { method, path: parts.remove(0), query: parts, body })
}

/// Splits a request target into its path and its query parameters, and percent-encodes literals.
fn split_target(target: TemplateString) -> Vec<TemplateString> {
    let (mut parts, mut current) = (Vec::new(), TemplateString::new());
    let encode = |text| Segment::Literal(utf8_percent_encode(text, ENCODED).to_string());
    for segment in &target {
        let Segment::Literal(literal) = segment else {
            current.push(segment.clone());
            continue;
        };
        let mut rest = literal.as_str();
        while let Some((head, tail)) = rest.split_once(if parts.is_empty() { '?' } else { '&' }) {
            current.extend((!head.is_empty()).then(|| encode(head)));
            parts.push(std::mem::take(&mut current));
            rest = tail;
        }
        current.extend((!rest.is_empty()).then(|| encode(rest)));
    }
    parts.push(current);
    parts
}

fn parse_json(node: &Node) -> Result<BodyTemplate> {
    Ok(match &node.value {
        Value::String(text) => BodyTemplate::String(parse_segments(node, text)?),
        Value::Boolean(boolean) => BodyTemplate::Literal((*boolean).into()),
        Value::Number(text) => BodyTemplate::Literal(
            text.parse::<Number>().map_err(|_| node.reject_value("is not a JSON number"))?.into(),
        ),
        Value::Array(items) => {
            BodyTemplate::Array(items.iter().map(parse_json).collect::<Result<_>>()?)
        }
        Value::Table(table) => {
            let fields = table.iter().map(|(name, node)| Ok((name.clone(), parse_json(node)?)));
            BodyTemplate::Object(fields.collect::<Result<_>>()?)
        }
    })
}

fn parse_segments(node: &Node, text: &str) -> Result<TemplateString> {
    parse_template(text, TemplateSyntax::Route).map_err(|error| node.build_error(error))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn target_is_split_at_literal_separators_and_percent_encoded() {
        let parse = |text| parse_template(text, TemplateSyntax::Route).unwrap();
        for (target, expected) in [
            ("/a&b/{c?}", vec!["/a&b/{c?}"]),
            ("/{a}?{b?}&c=?{d}&&", vec!["/{a}", "{b?}", "c=?{d}", "", ""]),
            ("/é \"#<>`\x7f%20{{?a=[|]", vec!["/%C3%A9%20%22%23%3C%3E%60%7F%20{{", "a=[|]"]),
        ] {
            let expected: Vec<_> = expected.into_iter().map(parse).collect();
            assert_eq!(split_target(parse(target)), expected, "{target}");
        }
    }
}
