"""How to get exact tokens out of each engine. No I/O: the hosts in `_live` do that.

steering      `ask=`, `supply=` and `sampling=`: turns a caller's request into a plan
needs         what planning asks its host to do, and the answers
plan          what to send, what the caller gets back, and what the record says of it
attempts      what to try for one call, and what to fall back on
knowledge     what is known of one server
trials        the small requests that find that out
settings      the sampling settings that a request goes with
endpoints     which endpoint a request is for
flags         the flags that make each engine send ids
hiding        takes what those flags added out of the reply again
findings      what a server ignored, and the remedy for its version
relay         cuts a reply into events, to be rewritten one by one
unstreamed    a whole reply, served as a stream
error_events  an error, for a stream that has begun
rendering     has an engine turn a request into ids
texts         has it turn ids into text
written_ids   ids that stay the text in which they came
prompt_ids    the fields in which engines take ids
supply        when a parent's ids may be sent
variants      the conversations that show where a template ends a turn
splice        the arithmetic on their ids
aborts        continues a reply that the engine aborted
through_chat  Messages and Responses, generated through Chat
"""

from .error_events import error_event
from .flags import with_token_flags
from .needs import CallFailed, Fetch, FindEpisode, FindPrefix, SideReply, SideRequest, Wait
from .plan import Plan
from .prompt_ids import prompt_ids_field
from .relay import ReplyFilter
from .steering import Steering
from .through_chat import error_body

__all__ = [
    "CallFailed",
    "Fetch",
    "FindEpisode",
    "FindPrefix",
    "Plan",
    "ReplyFilter",
    "SideReply",
    "SideRequest",
    "Steering",
    "Wait",
    "error_body",
    "error_event",
    "prompt_ids_field",
    "with_token_flags",
]
