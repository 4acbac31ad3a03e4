//! Telling a raw disk from files that only hold one.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use super::SECTOR;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Raw,
    /// An image, by the name that `qemu-img` has for its format.
    Image(&'static str),
    /// A VHD whose data stands as it is, ahead of a footer.
    FixedVhd,
    /// A compressed file, by the program that unpacks it.
    Packed(&'static str),
}

const VHD: &[u8] = b"conectix";
/// An offset, the bytes that stand there, and what they mean.
const SIGNATURES: &[(usize, &[u8], Format)] = &[
    (0, b"QFI\xfb\0\0\0\x01", Format::Image("qcow")),
    (0, b"QFI\xfb", Format::Image("qcow2")),
    (0, b"vhdxfile", Format::Image("vhdx")),
    (0, b"KDMV", Format::Image("vmdk")),
    (0, b"COWD", Format::Image("vmdk")),
    (0, b"# Disk DescriptorFile", Format::Image("vmdk")),
    (0, VHD, Format::Image("vpc")),
    (0x40, b"\x7f\x10\xda\xbe", Format::Image("vdi")),
    (0, b"QED\0", Format::Image("qed")),
    (0, b"WithoutFreeSpace", Format::Image("parallels")),
    (0, b"WithouFreSpacExt", Format::Image("parallels")),
    (0, b"Bochs Virtual HD Image", Format::Image("bochs")),
    (0, b"\x1f\x8b\x08", Format::Packed("gunzip")),
    (0, b"\xfd7zXZ\0", Format::Packed("unxz")),
    (0, b"\x28\xb5\x2f\xfd", Format::Packed("unzstd")),
    (4, b"1AY&SY", Format::Packed("bunzip2")),
    (0, b"PK\x03\x04", Format::Packed("unzip")),
];

impl Format {
    pub fn of(file: &File, size: u64) -> io::Result<Self> {
        let mut sector = vec![0; size.min(SECTOR) as usize];
        file.read_exact_at(&mut sector, 0)?;
        let has =
            |offset, bytes| sector.get(offset..).is_some_and(|it: &[u8]| it.starts_with(bytes));
        if let Some((.., format)) = SIGNATURES.iter().find(|(offset, bytes, _)| has(*offset, bytes))
        {
            return Ok(*format);
        }
        file.read_exact_at(&mut sector, size.saturating_sub(SECTOR))?;
        Ok(match () {
            _ if sector.starts_with(VHD) => Self::FixedVhd,
            _ if sector.starts_with(b"koly\0\0\0\x04") => Self::Image("dmg"),
            _ => Self::Raw,
        })
    }

    /// What the file is, and the command that makes a raw image of it.
    pub fn describe(self, path: &str) -> String {
        let convert = |name| format!("run `qemu-img convert -f {name} -O raw {path} disk.raw`");
        match self {
            Self::Raw => format!("is not whole sectors of {SECTOR} bytes; {}", convert("raw")),
            Self::FixedVhd | Self::Image("vpc") => format!("is a vhd image; {}", convert("vpc")),
            Self::Image(name) => format!("is a {name} image; {}", convert(name)),
            Self::Packed(program) => format!("is compressed; run `{program} {path}`"),
        }
    }
}
