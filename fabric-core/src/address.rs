use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use crate::{Error, Result};

/// Where an endpoint or listener is reached, such as `shm://name`.
///
/// The printed form is the serialised form. Clones share one allocation.
///
/// ```
/// # use selvedge_core::Address;
/// let address: Address = "shm://worker-3".parse()?;
/// assert_eq!((address.scheme(), address.location()), ("shm", "worker-3"));
/// # Ok::<(), selvedge_core::Error>(())
/// ```
#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Address(Arc<Parts>);

#[derive(PartialEq, Eq, Hash, PartialOrd, Ord)]
struct Parts {
    text: Box<str>,
    scheme_len: usize,
}

const SEPARATOR: &str = "://";

impl Address {
    /// The most bytes in a printed address. A later release may raise it.
    pub const MAX_LEN: usize = 128;

    /// Joins a scheme and a location.
    pub fn new(scheme: &str, location: impl fmt::Display) -> Result<Self> {
        format!("{scheme}{SEPARATOR}{location}").parse()
    }

    /// The part before `://`, which names the provider.
    pub fn scheme(&self) -> &str {
        &self.0.text[..self.0.scheme_len]
    }

    /// The part after `://`, which the provider interprets.
    pub fn location(&self) -> &str {
        &self.0.text[self.0.scheme_len + SEPARATOR.len()..]
    }

    /// The printed form.
    pub fn as_str(&self) -> &str {
        &self.0.text
    }
}

impl FromStr for Address {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let bad = |reason: &str| Err(Error::bad_address(text, reason));
        if text.len() > Self::MAX_LEN {
            return bad(&format!("it is longer than {} bytes", Self::MAX_LEN));
        }
        let Some((scheme, location)) = text.split_once(SEPARATOR) else {
            return bad("write it as provider://location, such as shm://name");
        };
        let in_scheme = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-';
        if scheme.is_empty() || !scheme.chars().all(in_scheme) {
            return bad("the provider is written in lower-case letters, digits and '-'");
        }
        if location.is_empty() || location.contains(char::is_control) {
            return bad("the location is empty or holds a control character");
        }
        Ok(Self(Arc::new(Parts { text: text.into(), scheme_len: scheme.len() })))
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

impl fmt::Debug for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.as_str().fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn printing_and_parsing_agree() {
        for text in ["shm://a", "shm:///run/app/socket", "tcp://[::1]:7000", "verbs-ud://x://y"] {
            assert_eq!(text.parse::<Address>().unwrap().to_string(), text);
        }
    }

    #[test]
    fn malformed_addresses_are_refused() {
        let long = format!("shm://{}", "x".repeat(Address::MAX_LEN));
        for text in ["", "shm", "://a", "shm://", "SHM://a", "shm://a\0b", &long] {
            assert!(matches!(text.parse::<Address>(), Err(Error::BadAddress { .. })), "{text:?}");
        }
    }
}
