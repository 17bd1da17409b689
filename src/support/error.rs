//! The one error type of the library.

use std::fmt::{self, Display};

/// What went wrong, as far as a caller might act on it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A model, a sample or an option is wrong.
    Invalid,
    /// The input is valid, but asks for something that this library or the target cannot do.
    Unsupported,
    /// A file could not be read or written.
    Io,
    /// No model was found that meets a budget.
    BudgetMissed,
    /// The caller asked to stop.
    Cancelled,
}

/// A failure, with one sentence that names its cause.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{}", Printable(message))]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

/// The result of anything in this library that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    /// An error of the given kind.
    #[cold]
    pub fn new(kind: ErrorKind, message: impl Display) -> Self {
        Self { kind, message: message.to_string() }
    }

    /// What kind of failure this is.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// Says where the failure happened: in which file, operator or sample.
    pub fn at(self, place: impl Display) -> Self {
        Self::new(self.kind, format_args!("{place}: {}", self.message))
    }
}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        Self::new(ErrorKind::Io, error)
    }
}

/// Adds the place of a failure to a result, building the text only on failure.
pub(crate) trait Context<T> {
    fn at<D: Display>(self, place: impl FnOnce() -> D) -> Result<T>;
}

impl<T, E: Into<Error>> Context<T> for Result<T, E> {
    fn at<D: Display>(self, place: impl FnOnce() -> D) -> Result<T> {
        self.map_err(|error| error.into().at(place()))
    }
}

/// Displays text from a user's file with the characters that would steer a terminal escaped.
#[derive(Clone, Copy, Debug)]
pub struct Printable<'a>(pub &'a str);

impl Display for Printable<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut text = String::with_capacity(self.0.len());
        for c in self.0.chars() {
            let reorders = matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
            if c.is_control() || reorders {
                text.extend(c.escape_default());
            } else {
                text.push(c);
            }
        }
        f.pad(&text)
    }
}

/// An [`ErrorKind::Invalid`] error with a formatted message.
macro_rules! invalid {
    ($($message:tt)+) => {
        $crate::support::error::Error::new($crate::support::error::ErrorKind::Invalid, format_args!($($message)+))
    };
}

/// An [`ErrorKind::Unsupported`] error with a formatted message.
macro_rules! unsupported {
    ($($message:tt)+) => {
        $crate::support::error::Error::new($crate::support::error::ErrorKind::Unsupported, format_args!($($message)+))
    };
}

/// Returns an [`ErrorKind::Invalid`] error unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::support::error::invalid!($($message)+));
        }
    };
}

pub(crate) use {ensure, invalid, unsupported};
