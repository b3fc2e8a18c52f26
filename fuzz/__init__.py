"""The proof that `exact` is never false. `docs/proof.md` says what it covers.

truth.py      draws what an engine really sampled, and the steps in which it was sent
encoders/     write that out as each engine would, sharing no code with streamtap
framing.py    turns events into bytes, and cuts them
calls.py      all of the above, drawn together
damage.py     drops, repeats, moves, mixes, garbles and cuts events
oracle.py     compares a record with the truth
"""
