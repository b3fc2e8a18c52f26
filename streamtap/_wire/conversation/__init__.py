"""Digests of what was asked and answered, the same in every dialect.

reading      A request or a reply as a `transcript`, with its dialect taken off.
fields       Takes values out of a request, in which any may be missing or of the wrong type.
hashing      The forgiving digests, by which a call finds its parent.
verbatim     The digests of what those forgive, which a prefix also needs.
echoes       Other places where the parent's reply may be in a request.
tools        Tools of every kind, as the functions that the model is shown.
forgiving    What a client may add to a reply as it echoes it.
media        Images, sounds and files.
fingerprint  Puts them together, as a record's `conversation`.
as_chat      The messages themselves in Chat's form, for `keep_messages`.
"""
