//! The part of a Triton `config.pbtxt` that changes what a client sees. The file is protobuf's text format.

use std::collections::BTreeMap;
use std::iter::Peekable;

use scull::Result;
use scull::hosting::{bail, ensure, error};

/// They make Triton change a request or an answer, which Scull would not do.
const REFUSED: [&str; 6] =
    ["ensemble_scheduling", "sequence_batching", "batch_input", "batch_output", "reshape", "allow_ragged_batch"];
const MAX_DEPTH: usize = 16;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Config {
    pub max_batch_size: Option<usize>,
    pub default_model_filename: Option<String>,
    pub versions: Policy,
    /// By the output's name.
    pub label_files: BTreeMap<String, String>,
    /// Of each input that has one, such as `FORMAT_NCHW`.
    pub formats: BTreeMap<String, String>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Policy {
    Latest(usize),
    Specific(Vec<u64>),
}

impl Default for Policy {
    fn default() -> Self {
        Self::Latest(1)
    }
}

/// A field of a message. A list gives one for each item.
#[derive(Default)]
struct Field<'a> {
    name: &'a str,
    text: &'a str,
    fields: Vec<Field<'a>>,
}

/// Words, marks, and strings with their first quote.
fn tokens(mut rest: &str) -> impl Iterator<Item = &str> {
    std::iter::from_fn(move || {
        loop {
            rest = rest.trim_start_matches(|own: char| own.is_whitespace() || ":,;\u{feff}".contains(own));
            let first = rest.chars().next()?;
            let mut is_escaped = false;
            let end = match first {
                '#' => rest.find('\n'),
                '"' | '\'' => rest[1..]
                    .find(|own| {
                        let is_end = own == first && !is_escaped;
                        is_escaped = own == '\\' && !is_escaped;
                        is_end
                    })
                    .map(|end| end + 1),
                _ if "{}[]<>".contains(first) => Some(1),
                _ => rest.find(|own: char| own.is_whitespace() || ":,;{}[]<>#".contains(own)),
            };
            let token;
            (token, rest) = rest.split_at(end.unwrap_or(rest.len()));
            match first {
                '#' => continue,
                '"' | '\'' => rest = rest.get(1..).unwrap_or_default(),
                _ => {}
            }
            return Some(token);
        }
    })
}

fn message<'a>(tokens: &mut Peekable<impl Iterator<Item = &'a str>>, depth: usize) -> Result<Vec<Field<'a>>> {
    ensure!(depth <= MAX_DEPTH, Model, "it nests deeper than {MAX_DEPTH}");
    let mut fields = Vec::new();
    loop {
        let name = match tokens.next() {
            None if depth == 0 => return Ok(fields),
            Some("}" | ">") if depth > 0 => return Ok(fields),
            Some(name) if name.starts_with(char::is_alphabetic) => name,
            other => bail!(Model, "expected a field's name, found {}", other.unwrap_or("the end")),
        };
        let is_list = tokens.next_if_eq(&"[").is_some();
        while !is_list || tokens.next_if_eq(&"]").is_none() {
            let field = match tokens.next() {
                Some("{" | "<") => Field { name, text: "", fields: message(tokens, depth + 1)? },
                None | Some("}" | ">" | "[" | "]") => bail!(Model, "{name} has no value"),
                Some(text) => Field { name, text: text.strip_prefix(['"', '\'']).unwrap_or(text), fields: Vec::new() },
            };
            ensure!(!REFUSED.contains(&name) || field.text == "false", Unsupported, "{name} is not supported");
            fields.push(field);
            if !is_list {
                break;
            }
        }
    }
}

impl Field<'_> {
    fn all(&self, name: &'static str) -> impl Iterator<Item = &Self> {
        self.fields.iter().filter(move |field| field.name == name)
    }

    fn text_of(&self, name: &'static str) -> Option<String> {
        self.all(name).last().map(|field| field.text.to_owned())
    }

    fn number(&self) -> Result<usize> {
        self.text.parse().map_err(|_| error!(Model, "{} must be a whole number", self.name))
    }
}

impl Config {
    pub fn parse(text: &str) -> Result<Self> {
        let root = Field { fields: message(&mut tokens(text).peekable(), 0)?, ..Field::default() };
        let versions = match root.all("version_policy").flat_map(|policy| &policy.fields).last() {
            Some(own) if own.name == "all" => Policy::Latest(usize::MAX),
            Some(own) if own.name == "specific" => {
                Policy::Specific(own.all("versions").map(|it| it.number().map(|it| it as u64)).collect::<Result<_>>()?)
            }
            Some(own) => Policy::Latest(own.all("num_versions").last().map_or(Ok(1), Field::number)?),
            None => Policy::default(),
        };
        let by_name = |ports, field| {
            root.all(ports).filter_map(|port| Some((port.text_of("name")?, port.text_of(field)?))).collect()
        };
        Ok(Self {
            max_batch_size: root.all("max_batch_size").last().map(Field::number).transpose()?,
            default_model_filename: root.text_of("default_model_filename"),
            versions,
            label_files: by_name("output", "label_filename"),
            formats: by_name("input", "format"),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_matters_is_read_and_the_rest_passed_over() {
        let text = "\u{feff}name: \"a } \\\" # b\"\r\nmax_batch_size : 8 # reshape {\r\n\
            input [ { name: 'x', dims: [ -1, 3 ] format: FORMAT_NCHW allow_ragged_batch: false } ]\
            output { name: \"y\"; label_filename: \"标签.txt\" } dynamic_batching < > instance_group []\
            version_policy: { specific: { versions: [1, 3] }}";
        let pair = |name: &str, text: &str| [(name.into(), text.into())].into();
        let expected = Config {
            max_batch_size: Some(8),
            default_model_filename: None,
            versions: Policy::Specific(vec![1, 3]),
            label_files: pair("y", "标签.txt"),
            formats: pair("x", "FORMAT_NCHW"),
        };
        assert_eq!(Config::parse(text).unwrap(), expected);
        // No beginning of it makes the parser panic or spin.
        assert!(text.char_indices().filter(|(end, _)| Config::parse(&text[..*end]).is_err()).count() > 100);
    }

    #[test]
    fn faults_are_named() {
        for (text, cause) in [
            ("input { reshape { shape: [] } }", "reshape is not supported"),
            ("max_batch_size: many", "whole number"),
            ("input {", "found the end"),
            (&"a {".repeat(99), "nests deeper"),
        ] {
            assert!(Config::parse(text).unwrap_err().to_string().contains(cause), "{text}");
        }
    }
}
