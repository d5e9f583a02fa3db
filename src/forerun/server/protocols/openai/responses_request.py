"""The body of a request to `/v1/responses`."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from forerun.server.bodies import Body, FailFast, FewMessages, LogprobCount, OneReply, Truncation, refusal
from forerun.server.protocols.openai.responses_items import AnyItem
from forerun.server.protocols.openai.responses_tools import AllowedReferences, ToolReference, Tools


class TextFormat(Body):
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str | None = None
    description: str | None = None
    definition: dict[str, Any] | None = Field(default=None, alias="schema")
    strict: bool = False  # if not, what cannot be enforced is ignored

    @classmethod
    def normalise(cls, fields: dict[str, Any]) -> dict[str, Any]:
        if (fields.get("type") == "json_schema") != ("schema" in fields):
            raise refusal("it has a schema if, and only if, its type is json_schema")
        return fields


class TextOptions(Body):
    format: TextFormat = TextFormat()


class ReasoningOptions(Body):
    effort: str | None = None


class ResponseRequest(OneReply):
    input: str | Annotated[list[AnyItem], FewMessages] = []
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    max_output_tokens: Annotated[int, Field(ge=1)] | None = None
    tools: Tools = []
    tool_choice: (
        Literal["none", "auto", "required"] | Annotated[ToolReference | AllowedReferences, Field(discriminator="type")]
    ) = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    include: Annotated[list[str], FailFast] = []
    top_logprobs: LogprobCount | None = None
    truncation: Truncation = "disabled"
    metadata: dict[str, str] = {}

    UNSUPPORTED: ClassVar[dict[str, tuple[Any, ...]]] = OneReply.UNSUPPORTED | {
        **dict.fromkeys(["conversation", "prompt"], ()),
        "background": (False,),
    }
