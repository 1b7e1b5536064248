//! Warnings that hold for a while, and are logged only when they start to.

/// The warnings of one source that hold now.
#[derive(Debug, Default)]
pub struct Warnings(Vec<String>);

impl Warnings {
    /// Replaces the warnings, and logs the new ones.
    pub fn set(&mut self, current: impl IntoIterator<Item = String>) {
        let previous = std::mem::replace(&mut self.0, Vec::from_iter(current));
        for warning in self.0.iter().filter(|it| !previous.contains(it)) {
            log::warn!("{warning}");
        }
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn iter(&self) -> impl Iterator<Item = &String> {
        self.0.iter()
    }
}
