//! The limits of real devices, as their providers report them.

/// What a device can do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Profile {
    pub name: &'static str,
    /// Whether it has RC queue pairs at all.
    pub reliable: bool,
    /// Scatter entries in one receive. A send has one, which every device takes.
    pub receive_entries: usize,
    pub max_inline: usize,
    /// It grants any inline size, and then reads the bytes as late as those of any other send.
    pub ignores_inline: bool,
    pub write_immediate: bool,
    pub moderation: bool,
    pub max_completions: usize,
    /// The largest completion queue that it finds memory for, whatever it advertises.
    pub affordable_completions: usize,
    /// iWARP delivers private data at its exact length. The others pad it with zeros.
    pub iwarp: bool,
    /// Its completions point to their pair, so polling one of a destroyed pair is a use after free.
    pub completions_point_to_pair: bool,
    /// The largest packet payload of its port. The caller's becomes the path's, as on RoCE.
    pub mtu: u16,
    pub numa_node: Option<usize>,
}

impl Profile {
    pub const MLX4: Self = Self { moderation: true, ..Self::ib("mlx4", 32, 1024) };
    /// The inline size is set by firmware; this one is common.
    pub const MLX5: Self = Self { moderation: true, ..Self::ib("mlx5", 32, 828) };
    pub const RXE: Self = Self { max_completions: 32_767, ..Self::ib("rxe", 32, 512) };
    pub const SIW: Self = Self { write_immediate: false, ..Self::iwarp("siw", 6, 80) };
    pub const IRDMA1: Self = Self::iwarp("irdma1", 3, 48);
    pub const IRDMA2: Self = Self::ib("irdma2", 13, 101);
    pub const IRDMA3: Self = Self::ib("irdma3", 14, 216);
    /// One of the models without immediate data.
    pub const CXGB4: Self = Self { write_immediate: false, ..Self::iwarp("cxgb4", 4, 280) };
    pub const BNXT_RE6: Self = Self::ib("bnxt_re6", 6, 96);
    pub const BNXT_RE13: Self = Self::ib("bnxt_re13", 13, 96);
    pub const ERDMA: Self = Self::iwarp("erdma", 1, 96);
    pub const HFI1: Self = Self::ib("hfi1", 96, 0);
    pub const QEDR: Self = Self { completions_point_to_pair: true, ..Self::ib("qedr", 4, 48) };
    pub const MANA: Self = Self { ignores_inline: true, ..Self::ib("mana", 15, 256) };
    pub const EFA: Self = Self { reliable: false, ..Self::ib("efa", 1, 0) };

    /// Every profile that can carry a connection.
    pub const ALL: [Self; 14] = [
        Self::MLX4,
        Self::MLX5,
        Self::RXE,
        Self::SIW,
        Self::IRDMA1,
        Self::IRDMA2,
        Self::IRDMA3,
        Self::CXGB4,
        Self::BNXT_RE6,
        Self::BNXT_RE13,
        Self::ERDMA,
        Self::HFI1,
        Self::QEDR,
        Self::MANA,
    ];

    /// siw goes on reading a longer send after later ones have completed.
    pub(super) fn max_unsignalled_len(&self) -> usize {
        if self.iwarp { 4095 } else { usize::MAX }
    }

    const fn ib(name: &'static str, receive_entries: usize, max_inline: usize) -> Self {
        Self {
            name,
            reliable: true,
            receive_entries,
            max_inline,
            ignores_inline: false,
            write_immediate: true,
            moderation: false,
            max_completions: 1 << 20,
            affordable_completions: usize::MAX,
            iwarp: false,
            completions_point_to_pair: false,
            mtu: 4096,
            numa_node: None,
        }
    }

    const fn iwarp(name: &'static str, receive_entries: usize, max_inline: usize) -> Self {
        Self { iwarp: true, ..Self::ib(name, receive_entries, max_inline) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use rctun::buffer::{CAPACITY, Layout, Trim};

    fn layouts() -> impl Iterator<Item = (Profile, usize, Layout)> {
        Profile::ALL.into_iter().flat_map(|profile| {
            [4096, 65_536]
                .map(|page| (profile, page, Layout::new(page, profile.receive_entries, 0)))
        })
    }

    fn trim_by_loop(layout: Layout, byte_len: usize) -> Trim {
        let mut trim = Trim { head_len: byte_len.min(layout.head()), used: 0, last_len: 0 };
        let mut left = byte_len - trim.head_len;
        while left > 0 {
            trim.last_len = left.min(layout.fragment());
            trim.used += 1;
            left -= trim.last_len;
        }
        trim
    }

    #[test]
    fn the_trim_equals_a_plain_loop() {
        for (_, _, layout) in layouts() {
            for byte_len in 0..=layout.capacity() {
                assert_eq!(layout.trim(byte_len), trim_by_loop(layout, byte_len), "{layout:?}");
            }
        }
    }

    #[test]
    fn each_layout_fits_its_device_with_the_smallest_fragments() {
        for (profile, page, layout) in layouts() {
            let case = format!("{} with pages of {page}: {layout:?}", profile.name);
            assert!(layout.fragments() < profile.receive_entries, "{case}");
            assert!(layout.capacity() >= CAPACITY, "{case}");
            assert_eq!(layout.fragment() % page, 0, "{case}");
            if layout.fragments() > 0 {
                let smaller = (layout.fragment() - page) * (profile.receive_entries - 1);
                assert!(layout.head() + smaller < CAPACITY, "{case}");
            }
        }
    }
}
