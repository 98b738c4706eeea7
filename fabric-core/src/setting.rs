//! Environment variables.

use crate::{Error, Result};
use std::env;
use std::ffi::OsString;
use std::time::Duration;

/// An environment variable that changes a default.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Setting {
    /// The variable.
    pub name: &'static str,
    /// The kind of value that it takes, such as `Boolean`, `Integer`, `Path` or `String`.
    pub kind: &'static str,
    /// What it does, with its default.
    pub help: &'static str,
}

impl Setting {
    /// Describes a variable.
    pub const fn new(name: &'static str, kind: &'static str, help: &'static str) -> Self {
        Self { name, kind, help }
    }
}

/// How selvedge's providers read theirs. One that is empty counts as unset.
#[doc(hidden)]
impl Setting {
    pub fn value(&self) -> Option<OsString> {
        env::var_os(self.name).filter(|value| !value.is_empty())
    }

    pub fn text(&self) -> Option<String> {
        self.value().map(|value| value.to_string_lossy().into_owned())
    }

    pub fn number(&self) -> Result<Option<u32>> {
        let parse = |text: String| {
            text.parse().map_err(|_| {
                Error::invalid(format!("{} is {text:?}; it must be a whole number", self.name))
            })
        };
        self.text().map(parse).transpose()
    }

    /// What the program chose, or else the variable's milliseconds. Linux's timers end at about nine hours.
    pub fn timeout(&self, chosen: Option<Duration>, default_ms: u32) -> Result<Duration> {
        let timeout = match chosen {
            Some(timeout) => timeout,
            None => Duration::from_millis(self.number()?.unwrap_or(default_ms).into()),
        };
        if !(Duration::from_millis(1)..=Duration::from_secs(8 * 3600)).contains(&timeout) {
            return Err(Error::invalid(format!("{} must be from 1 ms to 8 hours", self.name)));
        }
        Ok(timeout)
    }

    /// In libfabric's spellings.
    pub fn flag(&self) -> Result<Option<bool>> {
        let value = self.text().unwrap_or_default();
        match value.to_lowercase().as_str() {
            "" => Ok(None),
            "1" | "true" | "yes" | "on" => Ok(Some(true)),
            "0" | "false" | "no" | "off" => Ok(Some(false)),
            _ => Err(Error::invalid(format!("{} is {value:?}; set it to 0 or 1", self.name))),
        }
    }
}
