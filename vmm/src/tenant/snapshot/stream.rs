//! A saved guest as a stream of bytes. docs/snapshots.md has the format. A reader trusts nothing in it.

use std::io::{self, ErrorKind, Read, Write};
use std::ops::Range;

use anyhow::{Context, anyhow, bail, ensure};
use ringfence_backend::backing;
use ringfence_backend::ram::{self, GuestRam};
use ringfence_policies::PAGE_SIZE;
use serde::Serialize;
use serde::de::DeserializeOwned;
use vm_memory::{Bytes, GuestAddress};
use xxhash_rust::xxh3::Xxh3;

use crate::host::disk::GoOn;

pub const MAGIC: [u8; 12] = *b"ringfence vm";
const VERSION: u32 = 1;
const PAGE: usize = PAGE_SIZE as usize;
/// So much stays in the CPU's cache between being read, hashed and written.
const MOST_PAGE_BYTES: usize = 256 << 10;
/// No frame is longer. The state of 255 vCPUs takes about a sixth of it.
const MOST_FRAME_BYTES: u32 = 64 << 20;

/// The frames, in the order in which they come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Manifest = 1,
    /// A guest-physical address, and the bytes there. RAM that no frame has is zeros.
    Pages = 2,
    State = 3,
    /// The last frame.
    End = 4,
    /// In place of any frame, a tenant can say why it sends no more.
    Refusal = 5,
    /// After the end, a tenant says how the guest has fared.
    Report = 6,
    /// In a move, these are the pages that are sent because a device or ringfence may have written them.
    UnloggedPages = 7,
    /// In a move, either side says how far it has got.
    Step = 8,
}

const KINDS: [Kind; 8] = {
    use Kind::*;
    [Manifest, Pages, State, End, Refusal, Report, UnloggedPages, Step]
};

/// The other side's own word on why it sends no more.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Refused(pub String);

/// What follows a manifest.
pub enum Piece<'a> {
    Pages(u64, &'a [u8]),
    Step(&'a [u8]),
}

pub fn is_zeros(page: &[u8]) -> bool {
    page == [0; PAGE]
}

pub struct Writer<W> {
    out: W,
    /// Of all bytes so far but the checksums, so that no frame can be lost or moved unnoticed.
    /// It is `None` until the first frame.
    hash: Option<Box<Xxh3>>,
}

impl<W: Write> Writer<W> {
    pub fn new(out: W) -> Self {
        Self { out, hash: None }
    }

    /// The next frame begins a new stream.
    pub fn start_over(&mut self) {
        self.hash = None;
    }

    pub fn frame(&mut self, kind: Kind, parts: &[&[u8]]) -> io::Result<()> {
        let length = parts.iter().map(|part| part.len()).sum::<usize>();
        let length = u32::try_from(length).ok().filter(|it| *it <= MOST_FRAME_BYTES);
        let head = [kind as u32, length.ok_or(ErrorKind::FileTooLarge)?].map(u32::to_le_bytes);
        if self.hash.is_none() {
            self.out.write_all(&[&MAGIC[..], &VERSION.to_le_bytes()].concat())?;
        }
        let hash = self.hash.get_or_insert_default();
        for part in [head.as_flattened()].iter().chain(parts) {
            hash.update(part);
            self.out.write_all(part)?;
        }
        self.out.write_all(&hash.digest().to_le_bytes())
    }

    pub fn json(&mut self, kind: Kind, value: &impl Serialize) -> io::Result<()> {
        self.frame(kind, &[&serde_json::to_vec(value)?])
    }

    /// Writes the frame at once.
    pub fn tell(&mut self, kind: Kind, value: &impl Serialize) -> io::Result<()> {
        self.json(kind, value).and_then(|()| self.flush())
    }

    /// Writes the pages that `is_wanted` picks by their addresses and contents, and returns their size.
    /// `go_on` is told how many bytes have been looked at, after each piece.
    pub fn pages(
        &mut self,
        kind: Kind,
        ram: &GuestRam,
        ranges: impl IntoIterator<Item = Range<u64>>,
        mut is_wanted: impl FnMut(u64, &[u8]) -> bool,
        mut go_on: impl FnMut(u64) -> anyhow::Result<()>,
    ) -> anyhow::Result<u64> {
        let (mut buffer, mut total) = (vec![0; MOST_PAGE_BYTES], 0);
        for range in ranges.into_iter().flat_map(|range| ram::parts(ram, range)) {
            for start in range.clone().step_by(MOST_PAGE_BYTES) {
                let piece = &mut buffer[..MOST_PAGE_BYTES.min((range.end - start) as usize)];
                ram.read_slice(piece, GuestAddress(start))?;
                let pages = (start..).step_by(PAGE).zip(piece.chunks(PAGE));
                let (picks, mut offset) =
                    (Vec::from_iter(pages.map(|(at, page)| is_wanted(at, page))), 0);
                for run in picks.chunk_by(|left, right| left == right) {
                    let bytes = &piece[offset..piece.len().min(offset + run.len() * PAGE)];
                    if run[0] {
                        self.frame(kind, &[&(start + offset as u64).to_le_bytes(), bytes])?;
                        total += bytes.len() as u64;
                    }
                    offset += bytes.len();
                }
                go_on(piece.len() as u64)?;
            }
        }
        Ok(total)
    }

    /// Writes each page that is not all zeros.
    pub fn ram(&mut self, ram: &GuestRam, go_on: GoOn) -> anyhow::Result<u64> {
        self.pages(
            Kind::Pages,
            ram,
            backing::written_ranges(ram)?,
            |_, page| !is_zeros(page),
            |_| go_on(),
        )
    }

    pub fn flush(&mut self) -> io::Result<()> {
        self.out.flush()
    }

    pub fn into_inner(self) -> W {
        self.out
    }
}

pub struct Reader<R> {
    input: R,
    hash: Option<Box<Xxh3>>,
    payload: Vec<u8>,
}

fn read<const N: usize>(input: &mut impl Read) -> anyhow::Result<[u8; N]> {
    let mut bytes = [0; N];
    match input.read_exact(&mut bytes) {
        Err(error) if error.kind() == ErrorKind::UnexpectedEof => bail!("it ends too early"),
        result => Ok(result.map(|()| bytes)?),
    }
}

impl<R: Read> Reader<R> {
    pub fn new(input: R) -> Self {
        Self { input, hash: None, payload: Vec::new() }
    }

    /// The next frame begins a new stream.
    pub fn start_over(&mut self) {
        self.hash = None;
    }

    fn check_start(&mut self) -> anyhow::Result<()> {
        ensure!(read(&mut self.input)? == MAGIC, "it is no snapshot of ringfence");
        let version = u32::from_le_bytes(read(&mut self.input)?);
        ensure!(
            version == VERSION,
            "it has version {version} of the format, and this ringfence reads version {VERSION}"
        );
        Ok(())
    }

    /// Returns a frame only once its checksum has been checked. A refusal is the error [`Refused`].
    pub fn frame(&mut self) -> anyhow::Result<(Kind, &[u8])> {
        if self.hash.is_none() {
            self.check_start()?;
        }
        let hash = self.hash.get_or_insert_default();
        let head: [[u8; 4]; 2] = [read(&mut self.input)?, read(&mut self.input)?];
        let [number, length] = head.map(u32::from_le_bytes);
        let kind = KINDS.into_iter().find(|kind| *kind as u32 == number);
        let kind = kind
            .filter(|_| length <= MOST_FRAME_BYTES)
            .context("it is damaged: a frame is unknown or too long")?;
        self.payload.clear();
        self.payload.reserve((length as usize).min(2 * MOST_PAGE_BYTES));
        self.input.by_ref().take(length.into()).read_to_end(&mut self.payload)?;
        hash.update(head.as_flattened());
        hash.update(&self.payload);
        ensure!(
            u64::from_le_bytes(read(&mut self.input)?) == hash.digest(),
            "it is damaged: a checksum is wrong"
        );
        ensure!(kind != Kind::Refusal, Refused(decode(&self.payload)?));
        Ok((kind, &self.payload))
    }

    pub fn json<T: DeserializeOwned>(&mut self, wanted: Kind) -> anyhow::Result<T> {
        match self.frame()? {
            (kind, payload) if kind == wanted => decode(payload),
            (kind, _) => Err(misplaced(kind)),
        }
    }

    /// Reads all that follows the manifest. It gives `take` each piece, and returns the state.
    pub fn guest<T: DeserializeOwned>(
        &mut self,
        mut take: impl FnMut(Piece) -> anyhow::Result<()>,
    ) -> anyhow::Result<T> {
        loop {
            match self.frame()? {
                (Kind::Step, payload) => take(Piece::Step(payload))?,
                (Kind::Pages | Kind::UnloggedPages, payload) => {
                    let (address, bytes) =
                        payload.split_first_chunk().ok_or(misplaced(Kind::Pages))?;
                    take(Piece::Pages(u64::from_le_bytes(*address), bytes))?;
                }
                (Kind::State, payload) => {
                    let state = decode(payload)?;
                    return self.json::<()>(Kind::End).map(|()| state);
                }
                (kind, _) => return Err(misplaced(kind)),
            }
        }
    }
}

pub fn decode<T: DeserializeOwned>(payload: &[u8]) -> anyhow::Result<T> {
    serde_json::from_slice(payload).context("it has contents that this ringfence cannot read")
}

pub fn misplaced(kind: Kind) -> anyhow::Error {
    anyhow!("it is damaged: a frame of the kind {kind:?} makes no sense where it is")
}

#[cfg(test)]
mod tests {
    use super::*;

    const SIZE: usize = 3 << 20;

    fn new_ram() -> GuestRam {
        GuestRam::from_ranges(&[(GuestAddress(0), SIZE)]).unwrap()
    }

    fn load(bytes: &[u8]) -> anyhow::Result<(Vec<u8>, String)> {
        let (mut reader, ram, mut all) = (Reader::new(bytes), new_ram(), vec![0; SIZE]);
        reader.json::<u8>(Kind::Manifest)?;
        let state = reader.guest(|piece| match piece {
            Piece::Pages(address, bytes) => Ok(ram.write_slice(bytes, GuestAddress(address))?),
            Piece::Step(_) => Err(misplaced(Kind::Step)),
        })?;
        ram.read_slice(&mut all, GuestAddress(0))?;
        Ok((all, state))
    }

    #[test]
    fn a_guest_comes_back_whole_without_its_zeros_or_not_at_all() {
        let (ram, mut all, mut writer) = (new_ram(), vec![0; SIZE], Writer::new(Vec::new()));
        [5, (1 << 20) - 1, 1 << 20].into_iter().for_each(|at| all[at] = 7);
        ram.write_slice(&all, GuestAddress(0)).unwrap();
        writer.json(Kind::Manifest, &1).unwrap();
        writer.ram(&ram, &|| Ok(())).unwrap();
        writer.json(Kind::State, &"state").and(writer.json(Kind::End, &())).unwrap();
        let saved = writer.into_inner();
        assert!(saved.len() < 4 * PAGE && load(&saved).unwrap() == (all, "state".into()));

        for at in
            (0..100).chain((100..saved.len()).step_by(97)).chain(saved.len() - 60..saved.len())
        {
            let mut damaged = saved.clone();
            damaged[at] ^= 0x10;
            assert!(load(&damaged).is_err() && load(&saved[..at]).is_err(), "{at}");
        }
    }
}
