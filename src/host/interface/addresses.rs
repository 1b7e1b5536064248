//! Bringing the interface's addresses to the desired state.

use std::collections::HashSet;
use std::fs;
use std::path::PathBuf;

use ipnet::IpNet;

use super::Interface;
use crate::host::addresses::{self, Address};
use crate::host::{Desired, Error};

impl Interface {
    /// Linux before 5.18 keeps no mark on an address, so there the applied ones are written to
    /// `record`. A process that takes the device over then knows which are its own to remove.
    pub fn record_addresses_in(&mut self, record: PathBuf) {
        if self.is_persistent {
            let text = fs::read_to_string(&record).unwrap_or_default();
            self.applied
                .addresses
                .extend(text.lines().filter_map(|line| line.parse::<IpNet>().ok()));
        }
        self.record = Some(record);
    }

    fn write_record(&self) -> Result<(), Error> {
        let Some(record) = &self.record else { return Ok(()) };
        let present = self.present_addresses()?;
        let unmarked =
            present.iter().filter(|it| !it.automatic && self.applied.addresses.contains(&it.net));
        let text: String = unmarked.map(|address| format!("{}\n", address.net)).collect();
        if text.is_empty() {
            // Usually there is none.
            let _ = fs::remove_file(record);
        } else if let Err(error) = fs::write(record, text) {
            log::warn!("cannot write {}: {error}", record.display());
        }
        Ok(())
    }

    pub(super) fn apply_addresses(
        &mut self,
        desired: &Desired,
        has_ipv6: bool,
    ) -> Result<(), Error> {
        let possible = |net: &IpNet| has_ipv6 || net.addr().is_ipv4();
        let wanted: Vec<_> = desired.all_addresses().filter(possible).collect();
        self.applied.addresses.extend(&wanted);

        // Remove first: removing a primary address also removes its wanted secondaries.
        for Address { index, net, automatic, .. } in self.present_addresses()? {
            if !wanted.contains(&net) && (automatic || self.applied.addresses.contains(&net)) {
                addresses::remove(&self.netlink, index, net)
                    .map_err(self.spec.failed(&format!("remove {net} from")))?;
            }
        }
        self.applied.addresses.retain(|net| wanted.contains(net));
        let mut present: HashSet<_> = self.present_addresses()?.iter().map(|it| it.net).collect();
        let missing: Vec<_> = wanted.into_iter().filter(|&net| present.insert(net)).collect();
        for &net in &missing {
            addresses::add(&self.netlink, self.owner.index, net)
                .map_err(self.spec.failed(&format!("add {net} to")))?;
        }
        addresses::wait_until_local(&self.netlink, self.owner.index, &missing);
        self.write_record()?;
        match desired.addresses.iter().find(|net| !possible(net)) {
            Some(&address) => Err(Error::NoIpv6 { name: self.spec.name.clone(), address }),
            None => Ok(()),
        }
    }

    pub(super) fn present_addresses(&self) -> Result<Vec<Address>, Error> {
        let mut all =
            Address::all(&self.netlink).map_err(self.spec.failed("list the addresses of"))?;
        all.retain(|address| address.index == self.owner.index);
        Ok(all)
    }
}
