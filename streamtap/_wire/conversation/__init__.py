"""Digests of what was asked and answered, the same in every dialect.

reading      A request or a reply as a transcript, with its dialect taken off.
hashing      The forgiving digests, by which a call finds its parent.
verbatim     The digests of what those forgive, which a prefix also needs.
echoes       Other places where the parent's reply may be in a request.
media        Images, sounds and files.
fingerprint  Puts them together, as a record's `conversation`.
"""
