//! One descriptor, from its check until the NIC is done with it.

use ringfence_policies::nic::{Descriptor, Format};

use super::loans::{Lender, Loan, Return};
use super::reason::{Reason, Rejected};

#[derive(Default)]
pub struct Posted {
    /// For each word of the descriptor.
    loans: [Option<Loan>; 4],
}

impl Posted {
    /// Checks the host's copy of a descriptor, and makes it fit for the NIC.
    pub fn check(
        descriptor: &mut Descriptor,
        format: &Format,
        lender: &mut Lender,
    ) -> Result<Self, Rejected> {
        let mut posted = Self::default();
        let result = posted.fill(descriptor, format, lender);
        if result.is_err() {
            std::mem::take(&mut posted).end(lender, |_| Return::Unused);
        }
        result.map(|()| posted)
    }

    fn fill(
        &mut self,
        descriptor: &mut Descriptor,
        &Format { layout, room }: &Format,
        lender: &mut Lender,
    ) -> Result<(), Rejected> {
        let first = descriptor[0];
        let malformed = |why| Reason::Malformed(why).at(first);
        let buffers = (layout.buffers)(descriptor, room).map_err(malformed)?;
        for ((word, buffer), loan) in descriptor.iter_mut().zip(buffers).zip(&mut self.loans) {
            let Some(buffer) = buffer else { continue };
            if buffer.length > 0 {
                *loan = Some(lender.lend(*word, buffer).map_err(|reason| reason.at(*word))?);
            }
            *word = loan.as_ref().map_or(0, |loan| loan.host_address);
        }
        // The grants of a descriptor that looks done would be released while the NIC still has it.
        if (layout.is_done)(descriptor[layout.status_word]) {
            return Err(malformed("it is marked as done"));
        }
        lender.ledger.counters.descriptors += 1;
        Ok(())
    }

    /// The address of a buffer of it that lies in these I/O addresses.
    pub fn buffer_within(&self, range: (u64, u64)) -> Option<u64> {
        let mut claims = self.loans.iter().flatten().map(|loan| loan.claim);
        claims.find(|claim| claim.overlaps(range)).map(|claim| claim.address)
    }

    pub fn end(self, lender: &mut Lender, outcome_of_word: impl Fn(usize) -> Return) {
        for (word, loan) in self.loans.into_iter().enumerate() {
            if let Some(loan) = loan {
                lender.end(loan, outcome_of_word(word));
            }
        }
    }
}
