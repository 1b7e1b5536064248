//! One section while it runs: its lab, its interleaved rounds, and the rows that it yields.

use std::io::{IsTerminal, stderr};

use anyhow::{Context, Result, ensure};
use rctun_lab::Host;

use crate::contender::{Conditions, Contender, Link};
use crate::report::{Row, Series, Unit};
use crate::{Overrides, Section};

pub struct Run<'a> {
    pub section: &'a Section,
    pub overrides: &'a Overrides,
    /// The near one, the far one, then any others.
    pub hosts: &'a [Host],
    pub rounds: u8,
    pub conditions: Conditions,
    pub rows: Vec<Row>,
}

/// `items` are `N`.
pub fn array<T, const N: usize>(items: Vec<T>) -> [T; N] {
    items.try_into().unwrap_or_else(|_| unreachable!("each subject has one result"))
}

impl<'a> Run<'a> {
    /// Measures each of the labelled `subjects` once in every round, in random order. Returns, for
    /// each subject, a series in each of the `units`.
    pub fn interleave_all<S, const K: usize>(
        &self,
        mut subjects: Vec<(&str, S)>,
        units: [Unit; K],
        mut measure: impl FnMut(&mut S) -> Result<[f64; K]>,
    ) -> Result<Vec<[Series; K]>> {
        let empty = subjects.iter().map(|(label, _)| units.map(|unit| Series::new(label, unit)));
        let (mut series, mut order) = (Vec::from_iter(empty), Vec::from_iter(0..subjects.len()));
        for round in 1..=self.rounds {
            fastrand::shuffle(&mut order);
            for &n in &order {
                let (label, subject) = &mut subjects[n];
                show(&format!("{}: round {round} of {}, {label}", self.section.name, self.rounds));
                let values = measure(subject).with_context(|| format!("measuring {label}"))?;
                ensure!(values.iter().all(|value| value.is_finite()), "{label} gave {values:?}");
                series[n].iter_mut().zip(values).for_each(|(it, value)| it.values.push(value));
            }
        }
        show("");
        Ok(series)
    }

    /// [`Self::interleave_all`] for a fixed number of subjects.
    pub fn interleave<S, const N: usize, const K: usize>(
        &self,
        subjects: [(&str, S); N],
        units: [Unit; K],
        mut measure: impl FnMut(&S) -> Result<[f64; K]>,
    ) -> Result<[[Series; K]; N]> {
        self.interleave_all(subjects.into(), units, |subject| measure(subject)).map(array)
    }

    /// The same for contenders. Each is started afresh for its turn, so that one that spins takes
    /// nothing from the others.
    pub fn race<const N: usize, const K: usize>(
        &self,
        contenders: [(&str, Contender); N],
        units: [Unit; K],
        measure: impl Fn(&mut Link<'a>) -> Result<[f64; K]>,
    ) -> Result<[[Series; K]; N]> {
        self.interleave(contenders, units, |&contender| self.with(contender, &measure))
    }

    /// Starts a contender, measures it and stops it.
    pub fn with<T>(
        &self,
        contender: Contender,
        measure: impl FnOnce(&mut Link<'a>) -> Result<T>,
    ) -> Result<T> {
        let mut link = contender.start(self.hosts, self.conditions)?;
        let measured = measure(&mut link);
        // If the contender has died, that is the better explanation.
        link.stop().and(measured)
    }

    /// Adds a row with one figure.
    pub fn state(&mut self, measure: &str, value: &Series) -> &mut Row {
        let (measure, value) = (measure.into(), value.clone());
        self.rows.push_mut(Row { measure, value, against: None, target: None })
    }

    /// Adds a row with a ratio.
    pub fn compare(&mut self, measure: &str, value: &Series, against: &Series) -> &mut Row {
        let row = self.state(measure, value);
        row.against = Some(against.clone());
        row
    }
}

fn show(progress: &str) {
    if stderr().is_terminal() {
        eprint!("\r\x1b[K{progress}");
    }
}
