//! The JSON that `rctun status` and `probe` print.

use std::fmt;
use std::ops::Deref;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

/// Paths are JSON pointers, such as `/drops/no_route`. A path that leads nowhere is an error, so
/// that a misspelt counter cannot pass for zero.
#[derive(Clone, Debug, PartialEq)]
pub struct Report(Value);

impl Report {
    pub fn parse(text: &str) -> Result<Self> {
        Ok(Self(serde_json::from_str(text).with_context(|| format!("not JSON: {text}"))?))
    }

    pub fn at(&self, path: &str) -> Result<&Value> {
        self.0.pointer(path).with_context(|| format!("no {path} in {self}"))
    }

    pub fn count(&self, path: &str) -> Result<u64> {
        self.at(path)?.as_u64().with_context(|| format!("{path} is not a count in {self}"))
    }

    pub fn list(&self, path: &str) -> Result<Vec<Report>> {
        let list = self.at(path)?.as_array().with_context(|| format!("{path} is not a list"))?;
        Ok(list.iter().cloned().map(Self).collect())
    }

    /// Adds up the count at `path` in each member of `list`.
    pub fn sum(&self, list: &str, path: &str) -> Result<u64> {
        self.list(list)?.iter().map(|member| member.count(path)).sum()
    }

    /// The part of a status that is about one peer.
    pub fn peer(&self, name: &str) -> Result<Report> {
        let peer = self.list("/peers")?.into_iter().find(|peer| peer["name"] == name);
        peer.with_context(|| format!("no peer {name}"))
    }

    /// Fails unless a status shows no queue pair, and every buffer free. Counts the buffers.
    pub fn whole_pools(&self) -> Result<u64> {
        self.expect("/queue_pairs", 0)?;
        self.expect_at_least("/lanes/0/send_buffers", 1)?;
        let whole = |list, buffers| {
            let (all, free) =
                (self.sum(list, buffers)?, self.sum(list, &format!("{buffers}_free"))?);
            ensure!(free == all, "{free} of {all} {buffers} are free");
            Ok(all)
        };
        Ok(whole("/lanes", "/send_buffers")? + whole("/devices", "/receive_buffers")?)
    }

    pub fn expect(&self, path: &str, wanted: impl Into<Value>) -> Result<()> {
        let (found, wanted) = (self.at(path)?, wanted.into());
        ensure!(*found == wanted, "{path} is {found}, not {wanted}");
        Ok(())
    }

    pub fn expect_at_least(&self, path: &str, least: u64) -> Result<()> {
        let found = self.count(path)?;
        ensure!(found >= least, "{path} is {found}, less than {least}");
        Ok(())
    }

    /// Fails unless `words` occur somewhere under `path`, in either case.
    pub fn expect_words(&self, path: &str, words: &str) -> Result<()> {
        let found = self.at(path)?.to_string();
        let occurs = found.to_lowercase().contains(&words.to_lowercase());
        ensure!(occurs, "{path} does not mention {words:?}: {found}");
        Ok(())
    }
}

impl Deref for Report {
    type Target = Value;

    fn deref(&self) -> &Value {
        &self.0
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
