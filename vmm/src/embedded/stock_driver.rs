//! When Linux's own virtio-iommu driver unmaps. Only its command line says so, and most kernels
//! are built to defer.

use ringfence_policies::Invalidation;

/// The word that asks for this. It goes first, so that the operator's own has the last say.
pub fn word_for(invalidation: Invalidation) -> &'static str {
    match invalidation {
        Invalidation::Strict => "iommu.strict=1",
        Invalidation::Deferred => "iommu.strict=0",
    }
}

/// As Linux reads it: by its first letters, and only up to the words for init.
pub fn asked_for(cmdline: &str) -> Option<Invalidation> {
    let read = |word: &str| match word
        .replace('"', "")
        .strip_prefix("iommu.strict=")?
        .to_ascii_lowercase()
        .as_bytes()
    {
        [b'1' | b'y' | b't', ..] | [b'o', b'n', ..] => Some(Invalidation::Strict),
        [b'0' | b'n' | b'f', ..] | [b'o', b'f', ..] => Some(Invalidation::Deferred),
        _ => None,
    };
    cmdline.split_whitespace().take_while(|word| *word != "--").filter_map(read).last()
}

#[test]
fn the_last_word_for_the_kernel_counts() {
    for (cmdline, expected) in [
        ("quiet", None),
        ("iommu.strict=1 ro iommu.strict=Off", Some(Invalidation::Deferred)),
        ("iommu.strict=\"0\" iommu.strict=maybe", Some(Invalidation::Deferred)),
        ("iommu.strict=y -- iommu.strict=0", Some(Invalidation::Strict)),
    ] {
        assert_eq!(asked_for(cmdline), expected, "{cmdline}");
    }
}
