//! The way in: [`receive`] takes messages from the devices and posts the next receives, and
//! [`deliver`] checks each message and writes its packets to the TUN.

mod deliver;
mod receive;

pub(super) use deliver::Copies;
