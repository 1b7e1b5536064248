//! One section while it runs: its lab, its interleaved rounds, and the rows that it yields.

use std::array;
use std::io::{IsTerminal, stderr};

use anyhow::{Context, Result, ensure};
use rctun_lab::Host;

use crate::Congestion;
use crate::contender::{Conditions, Contender, Link};
use crate::report::{Row, Series, Unit};

pub struct Run<'a> {
    pub name: &'static str,
    /// The near one, the far one, then any others.
    pub hosts: &'a [Host],
    pub rounds: u8,
    pub conditions: Conditions,
    /// Those that [`Run::under_each_congestion`] goes through.
    pub congestions: &'a [Congestion],
    pub rows: Vec<Row>,
}

impl<'a> Run<'a> {
    /// Runs `part` under each congestion control, and names that in the rows which it adds.
    pub fn under_each_congestion(&mut self, part: impl Fn(&mut Self) -> Result<()>) -> Result<()> {
        let usual = self.conditions;
        for &congestion in self.congestions {
            let earlier = self.rows.len();
            self.conditions = Conditions { congestion, ..usual };
            part(self).with_context(|| format!("under {congestion}"))?;
            for row in &mut self.rows[earlier..] {
                row.measure = format!("{}, {congestion}", row.measure);
            }
        }
        self.conditions = usual;
        Ok(())
    }

    /// Measures each of the labelled `subjects` once in every round, each round starting with the
    /// next. Returns, for each subject, a series in each of the `units`.
    pub fn interleave<S, const N: usize, const K: usize>(
        &self,
        subjects: [(&str, S); N],
        units: [Unit; K],
        mut measure: impl FnMut(&S) -> Result<[f64; K]>,
    ) -> Result<[[Series; K]; N]> {
        let mut series = array::from_fn(|n| units.map(|unit| Series::new(subjects[n].0, unit)));
        for round in 0..usize::from(self.rounds) {
            for n in (0..N).map(|turn| (round + turn) % N) {
                let (label, subject) = &subjects[n];
                self.show(&format!(
                    "{}: round {} of {}, {label}",
                    self.name,
                    round + 1,
                    self.rounds
                ));
                let values = measure(subject).with_context(|| format!("measuring {label}"))?;
                ensure!(values.iter().all(|value| value.is_finite()), "{label} gave {values:?}");
                series[n].iter_mut().zip(values).for_each(|(it, value)| it.values.push(value));
            }
        }
        self.show("");
        Ok(series)
    }

    /// Like [`interleave`](Self::interleave). Each contender is started afresh for its turn, so
    /// that one that spins takes nothing from the others.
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

    fn show(&self, progress: &str) {
        if stderr().is_terminal() {
            eprint!("\r\x1b[K{progress}");
        }
    }
}
