//! Finding and reading the files that make up one configuration.

use std::fs::{self, Metadata, OpenOptions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::document::Document;
use super::{Config, Error, MAX_PEERS, schema};

/// The most text in a file and its drop-ins together.
const MAX_BYTES: usize = 2 << 20;
/// Enough for a file per peer, and as many again.
const MAX_DROP_INS: usize = 2 * MAX_PEERS;

/// Where configurations are found by name.
pub fn directory() -> PathBuf {
    let chosen = std::env::var_os("RCTUN_CONFIG_DIR").filter(|path| !path.is_empty());
    chosen.map_or_else(|| "/etc/rctun".into(), PathBuf::from)
}

/// The file that a command's `CONFIG` argument means: a path if it has a slash or ends in
/// `.toml`, else a name in [`directory`].
pub fn locate(argument: impl AsRef<Path>) -> PathBuf {
    let argument = argument.as_ref();
    if argument.as_os_str().as_encoded_bytes().contains(&b'/') || is_toml(argument) {
        argument.to_owned()
    } else {
        directory().join(argument).with_added_extension("toml")
    }
}

/// The names of the configurations in [`directory`], sorted.
pub fn names() -> Vec<String> {
    let paths = list(&directory()).unwrap_or_default();
    let stems = paths.iter().filter(|path| is_toml(path)).filter_map(|path| path.file_stem());
    stems.map(|stem| stem.to_string_lossy().into_owned()).collect()
}

pub(super) fn drop_in_folder(main: &Path) -> PathBuf {
    main.with_added_extension("d")
}

fn is_toml(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension == "toml")
}

/// A folder's entries in order, without the hidden ones.
fn list(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let mut paths = Vec::new();
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        if paths.len() == MAX_DROP_INS {
            return Err(io::Error::other(format!("it has more than {MAX_DROP_INS} files")));
        }
        if !entry.file_name().as_encoded_bytes().starts_with(b".") {
            paths.push(entry.path());
        }
    }
    paths.sort();
    Ok(paths)
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Text {
    pub path: PathBuf,
    pub text: String,
}

/// The text of a configuration file and of its drop-ins.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Files {
    pub(super) main: Text,
    pub drop_ins: Vec<Text>,
    /// The files in the drop-in folder that are not named `*.toml`.
    #[serde(skip)]
    pub skipped: Vec<PathBuf>,
}

impl Files {
    /// Reads `path`, then `path.d/*.toml` in the order of their names.
    pub fn read(path: &Path) -> Result<Self, Error> {
        let mut remaining = MAX_BYTES;
        let mut read = |path: PathBuf, if_missing| {
            let (text, _) = read_text(&path, remaining, if_missing)?;
            let text = text.ok_or_else(|| too_large(&path))?;
            remaining -= text.len();
            Ok(Text { path, text })
        };
        let main = read(path.to_owned(), "`rctun init` writes one")?;
        let folder = drop_in_folder(path);
        let entries = match list(&folder) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Vec::new(),
            entries => entries.map_err(|error| Error::unreadable(&folder, &error, ""))?,
        };
        let (drop_ins, skipped): (Vec<_>, _) = entries.into_iter().partition(|path| is_toml(path));
        let drop_ins = drop_ins.into_iter().map(|path| read(path, "remove the dangling link"));
        Ok(Self { main, drop_ins: drop_ins.collect::<Result<_, Error>>()?, skipped })
    }

    /// The main file.
    pub fn path(&self) -> &Path {
        &self.main.path
    }

    pub fn main_text(&self) -> &str {
        &self.main.text
    }

    /// A hash of the texts, in their order.
    pub(super) fn digest(&self) -> String {
        let mut hasher = blake3::Hasher::new();
        for file in std::iter::once(&self.main).chain(&self.drop_ins) {
            hasher.update(&file.text.len().to_le_bytes()).update(file.text.as_bytes());
        }
        hasher.finalize().to_string()
    }

    /// Merges, parses and checks the files.
    pub fn parse(&self) -> Result<Config, Error> {
        if self.main.text.len() > MAX_BYTES {
            return Err(too_large(self.path()));
        }
        let mut document = Document::new(&self.main);
        for file in std::iter::once(&self.main).chain(&self.drop_ins) {
            document.merge(file)?;
        }
        schema::read(&document, self.path())
    }
}

fn too_large(path: &Path) -> Error {
    let limit = MAX_BYTES >> 20;
    Error::in_file(path, format!("too large: a file and its drop-ins may hold {limit} MiB in all"))
}

/// Reads a regular file. The text is `None` if it is longer than `limit`.
pub fn read_text(
    path: &Path,
    limit: usize,
    if_missing: &str,
) -> Result<(Option<String>, Metadata), Error> {
    let unreadable = |error| Error::unreadable(path, &error, if_missing);
    // Opening a FIFO would otherwise wait for a writer.
    let file = OpenOptions::new().read(true).custom_flags(libc::O_NONBLOCK).open(path);
    let file = file.map_err(unreadable)?;
    let metadata = file.metadata().map_err(unreadable)?;
    if !metadata.is_file() {
        return Err(Error::in_file(path, "not a regular file"));
    }
    let mut bytes = Vec::new();
    file.take(limit as u64 + 1).read_to_end(&mut bytes).map_err(unreadable)?;
    if bytes.len() > limit {
        return Ok((None, metadata));
    }
    if matches!(bytes[..], [0xff, 0xfe, ..] | [0xfe, 0xff, ..] | [0, _, 0, ..] | [_, 0, _, 0, ..]) {
        return Err(Error::in_file(path, "this looks like UTF-16; save it as UTF-8"));
    }
    let text = String::from_utf8(bytes).map_err(|error| {
        let line = line_of(error.as_bytes(), error.utf8_error().valid_up_to());
        Error::new(format_args!("{}:{line}: not UTF-8 text; save it as UTF-8", path.display()))
    })?;
    Ok((Some(text), metadata))
}

pub(super) fn line_of(text: &[u8], offset: usize) -> usize {
    1 + text.iter().take(offset).filter(|&&byte| byte == b'\n').count()
}

/// Gives `path` new content in one step, so that a reader sees the old or the new. It follows no
/// link, which makes it safe for root in a folder that belongs to `owner`.
pub fn replace_file(path: &Path, content: &[u8], mode: u32, owner: Option<u32>) -> io::Result<()> {
    let temporary = path.with_added_extension(format!("{:016x}", getrandom::u64()?));
    let mut file = OpenOptions::new().write(true).create_new(true).mode(mode).open(&temporary)?;
    let result = file
        .write_all(content)
        .and_then(|()| file.set_permissions(PermissionsExt::from_mode(mode)))
        // The unit forbids the daemon that call, even where it would change nothing.
        .and_then(|()| owner.map_or(Ok(()), |owner| fchown(&file, Some(owner), None)))
        .and_then(|()| fs::rename(&temporary, path));
    if result.is_err() {
        // The first error is the one to report.
        let _ = fs::remove_file(&temporary);
    }
    result
}
