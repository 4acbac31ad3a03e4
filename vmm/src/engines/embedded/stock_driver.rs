//! How Linux's own virtio-iommu driver works. Only its command line says so: most kernels are
//! built to defer their unmaps, and some to pass DMA through.

use ringfence_policies::Invalidation;

/// The word that asks for this. It goes first, so that the operator's own has the last say.
pub fn word_for(invalidation: Invalidation) -> &'static str {
    match invalidation {
        Invalidation::Strict => "iommu.strict=1",
        Invalidation::Deferred => "iommu.strict=0",
    }
}

/// The words before those for init, each with the gap after it. Quotes keep a word together.
fn kernel_words(cmdline: &str) -> impl Iterator<Item = &str> {
    let mut is_quoted = false;
    let is_gap = move |letter: char| {
        is_quoted ^= letter == '"';
        letter.is_ascii_whitespace() && !is_quoted
    };
    cmdline.split_inclusive(is_gap).take_while(|word| word.trim_end() != "--")
}

/// Turns passthrough off for a policy that refuses it, where it would leave the devices dead. The word goes
/// after the operator's own, such as `iommu=pt`, and ahead of those for init.
pub fn without_passthrough(cmdline: &str) -> String {
    let (for_kernel, for_init) = cmdline.split_at(kernel_words(cmdline).map(str::len).sum());
    format!("{} iommu.passthrough=0 {for_init}", for_kernel.trim_end()).trim_end().into()
}

/// Reads `iommu.strict` as Linux does, by the first letters of its value.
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
    kernel_words(cmdline).filter_map(read).last()
}

#[test]
fn the_last_word_for_the_kernel_counts() {
    for (cmdline, expected) in [
        ("quiet", None),
        ("iommu.strict=1 ro iommu.strict=Off", Some(Invalidation::Deferred)),
        ("iommu.strict=\"0\" iommu.strict=maybe", Some(Invalidation::Deferred)),
        ("iommu.strict=1 a=\"b -- c\" iommu.strict=0", Some(Invalidation::Deferred)),
        ("iommu.strict=0 a=\"b iommu.strict=1\"", Some(Invalidation::Deferred)),
        ("iommu.strict=y -- iommu.strict=0", Some(Invalidation::Strict)),
    ] {
        assert_eq!(asked_for(cmdline), expected, "{cmdline}");
    }
}

#[test]
fn the_word_against_passthrough_is_the_last_for_the_kernel() {
    for (cmdline, expected) in [
        ("iommu=pt", "iommu=pt iommu.passthrough=0"),
        ("iommu=pt -- -f", "iommu=pt iommu.passthrough=0 -- -f"),
        ("a=\"b -- c\" ro", "a=\"b -- c\" ro iommu.passthrough=0"),
    ] {
        assert_eq!(without_passthrough(cmdline), expected);
    }
}
