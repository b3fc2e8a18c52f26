"""An abort never reaches the agent as an answer.

An engine aborts its calls to load new weights, and answers each with status 200 and half a reply.
So a reply is made in *legs*, one request each, and the agent and the record get them as one:

    leg 1    prompt                 -> "The answer" abort
    leg 2    prompt + "The answer"  -> " is 42." stop

A reply is continued from its own ids wherever that is sure to give what one leg would have given.
Where it is not, a reply of which nothing was served is asked for again, and any other ends in an
error. Continuing comes first because asking again favours replies that are short.

streamed, whole  The legs of each kind of reply.
seam             Whether a leg can be continued, and whether the next one joined it.
reading          What an event shows of how far the reply has come.
legs             The request for the next leg, and how its counts become the whole reply's.
"""

from .seam import Inexact
from .streamed import StreamedReply
from .whole import WholeReply

__all__ = ["Inexact", "StreamedReply", "WholeReply"]
