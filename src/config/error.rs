//! A mistake in a configuration or key file.

use std::fmt;
use std::io;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

/// Reads `FILE:LINE: KEY: what is wrong; what to do`, without the parts that do not apply.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    message: String,
    pub(super) denied: Option<PathBuf>,
}

impl Error {
    /// Control characters are escaped: a file's name may have them, and so may a token that the
    /// TOML parser accepts as a number.
    pub(super) fn new(text: impl fmt::Display) -> Self {
        let mut message = String::new();
        for c in text.to_string().chars() {
            if c.is_control() { message.extend(c.escape_debug()) } else { message.push(c) }
        }
        Self { message, denied: None }
    }

    pub(super) fn in_file(path: &Path, problem: impl fmt::Display) -> Self {
        Self::new(format_args!("{}: {problem}", path.display()))
    }

    /// `if_missing` is the advice for a file that does not exist.
    pub(super) fn unreadable(path: &Path, error: &io::Error, if_missing: &str) -> Self {
        let denied = error.kind() == io::ErrorKind::PermissionDenied;
        let problem = match error.kind() {
            io::ErrorKind::NotFound => format!("no such file; {if_missing}"),
            _ if denied => "permission denied; run this as root".to_owned(),
            _ => error.to_string(),
        };
        let message = format!("cannot read {}: {problem}", path.display());
        Self { denied: denied.then(|| path.to_owned()), ..Self::new(message) }
    }

    /// Whether permission to read a file was denied. Its content may still be valid.
    pub fn is_denied(&self) -> bool {
        self.denied.is_some()
    }
}

/// Quotes a user's text for a message, truncated if it is long. A key is never shown.
pub(super) fn quoted(text: &str) -> String {
    const MAX_CHARS: usize = 64;
    if super::Key::decode(text).is_some() {
        return "a secret key".to_owned();
    }
    match text.char_indices().nth(MAX_CHARS) {
        Some((end, _)) => format!("{:?}...", &text[..end]),
        None => format!("{text:?}"),
    }
}

/// The word that `wrong` is most likely a misspelling of.
pub(super) fn nearest<'a>(wrong: &str, words: &[&'a str]) -> Option<&'a str> {
    let letters = |word: &str| -> String {
        word.chars().take(64).filter(|c| c.is_alphanumeric()).collect::<String>().to_lowercase()
    };
    let wrong = letters(wrong);
    let scored = words.iter().map(|&word| {
        let right = letters(word);
        let related = wrong.len() >= 3 && (right.contains(&wrong) || wrong.contains(&right));
        let score = strsim::normalized_damerau_levenshtein(&wrong, &right);
        (if related { 0.6 + 0.4 * score } else { score }, word)
    });
    scored.filter(|(score, _)| *score >= 0.6).max_by(|a, b| a.0.total_cmp(&b.0)).map(|best| best.1)
}
