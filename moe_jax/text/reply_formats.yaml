# How each family writes its reasoning and its tool calls.
#
# model_types  The families that use it. Of a family's several, the one that the chat template shows is taken.
# marker       A chat template shows the format if it has all of these words.
# turn_start   A pattern for the end of a prompt, before any part of the reply that the template writes.
# opens        The tags that start a call. It runs to the next tag that is not inside one of its values.
# around       The other tags that stand before, between and after calls. Models leave some out.
# untagged     How calls start when the model leaves out their tag. It counts only at the very start of a reply.
# name         A pattern for what follows such a start, up to the arguments. Without one, a call is a JSON object with a
#              name and arguments, or a list of those.
# key          A pattern for what comes before each value, if the arguments are tagged parameters. Its groups
#              `string` and `json` match where that says how the value is written.
# efforts      The values of `reasoning_effort` that the model knows, if its template would pass on any.
# sorts_schemas  The template sorts the tools' keys, so a grammar takes tagged parameters in that order.
# writing      The same reply as text, to make a grammar from. A call has a NAME, ARGUMENTS, and perhaps its INDEX.
#              With a `parameter`, the arguments are one for each KEY and VALUE, and a string is written as it is.
#              `other_begins` are what models also write in place of `begin`.
#              With a `quote` or a `namespace`, the arguments are in one of the notations of `calls/nested.py`.
#              `no_reasoning` starts a reply that has none. `content_begin`, `content_end` and `message_end` frame it.

hermes:
  model_types: [qwen2, qwen2_moe, qwen3, qwen3_moe, qwen3_next]
  marker: '{"name": <function-name>'
  turn_start: '<\|im_start\|>assistant\n'
  opens: ['<tool_call>']
  around: ['</tool_call>']
  writing:
    call: "<tool_call>\n{\"name\": \"NAME\", \"arguments\": ARGUMENTS}\n</tool_call>"
    between: "\n"

qwen_xml:
  model_types:
    [qwen3_moe, qwen3_next, qwen3_5_moe, qwen3_5_moe_text, qwen4_moe, qwen4_moe_text, qwen4_exp, qwen4_exp_text, nemotron_h]
  marker: '<function='
  turn_start: '<\|im_start\|>assistant\n'
  opens: ['<function=']
  around: ['<tool_call>', '</function>', '</tool_call>']
  name: '(?P<name>[^<>\n]+)>'
  key: '<parameter=(?P<key>[^<>\n]+)>'
  writing:
    begin: "<tool_call>\n"
    other_begins: ['']
    call: "<function=NAME>\nARGUMENTS</function>\n"
    parameter: "<parameter=KEY>\nVALUE\n</parameter>\n"
    between: "</tool_call>\n<tool_call>\n"
    end: '</tool_call>'

granite:
  model_types: [granitemoe]
  marker: '<|tool_call|>'
  turn_start: '<\|start_of_role\|>assistant[^<]*<\|end_of_role\|>'
  opens: ['<|tool_call|>', '<tool_call>']
  untagged: '[{"name":'
  around: ['</tool_call>']
  writing:
    begin: '<|tool_call|>['
    other_begins: ['<tool_call>[']
    call: &listed '{"name": "NAME", "arguments": ARGUMENTS}'
    between: ', '
    end: ']'

mistral:
  model_types: [mixtral]
  marker: '[TOOL_CALLS]'
  turn_start: '\[/INST\]|\[/TOOL_RESULTS\]'
  opens: ['[TOOL_CALLS]']
  writing: {begin: '[TOOL_CALLS] [', other_begins: ['[TOOL_CALLS]['], call: *listed, between: ', ', end: ']'}

kimi:
  model_types: [kimi_k2, kimi_k25, kimi_linear]
  marker: '<|tool_calls_section_begin|>'
  turn_start: '<\|im_assistant\|>[^<]*<\|im_middle\|>'
  opens: ['<|tool_call_begin|>']
  around: ['<|tool_calls_section_begin|>', '<|tool_call_end|>', '<|tool_calls_section_end|>']
  # Kimi's chat template needs the model's own call ids back, so they are captured.
  name: '\s*(?P<id>(?:functions\.)?(?P<name>[^\s:<]+)(?::\d+)?)\s*<\|tool_call_argument_begin\|>'
  writing:
    begin: '<|tool_calls_section_begin|>'
    other_begins: ['']
    call: '<|tool_call_begin|>functions.NAME:INDEX<|tool_call_argument_begin|>ARGUMENTS<|tool_call_end|>'
    end: '<|tool_calls_section_end|>'

kimi_k3:
  model_types: [kimi_k3]
  marker: '<|open|> <|end_of_msg|>'
  turn_start: '<\|open\|>message role="assistant"(?: name="[^"]*")?<\|sep\|>'
  opens: ['<|open|>call']
  around: ['<|open|>tools<|sep|>', '<|close|>call<|sep|>', '<|close|>tools<|sep|>']
  name: ' tool="(?P<name>[^"<]+)"(?: index="[0-9]*")?<\|sep\|>'
  key: '<\|open\|>argument key="(?P<key>[^"<]+)"(?: type="(?:(?P<string>string)|(?P<json>\w+))")?<\|sep\|>'
  sorts_schemas: true
  writing:
    reasoning_begin: '<|open|>think<|sep|>'
    reasoning_end: '<|close|>think<|sep|>'
    content_begin: '<|open|>response<|sep|>'
    content_end: '<|close|>response<|sep|>'
    message_end: '<|close|>message<|sep|>'
    begin: '<|open|>tools<|sep|>'
    other_begins: ['']
    call: '<|open|>call tool="NAME" index="INDEX"<|sep|>ARGUMENTS<|close|>call<|sep|>'
    first_index: 1
    parameter: '<|open|>argument key="KEY" type="TYPE"<|sep|>VALUE<|close|>argument<|sep|>'
    string_parameter: '<|open|>argument key="KEY" type="string"<|sep|>VALUE<|close|>argument<|sep|>'
    escapes_keys: true
    end: '<|close|>tools<|sep|>'

deepseek_v3: &deepseek
  model_types: [deepseek_v2, deepseek_v3]
  marker: '```json'
  turn_start: '<｜Assistant｜>|<｜tool▁outputs?▁end｜>'
  opens: ['<｜tool▁call▁begin｜>']
  around: ['<｜tool▁calls▁begin｜>', '<｜tool▁call▁end｜>', '<｜tool▁calls▁end｜>']
  name: '(function<｜tool▁sep｜>)?(?P<name>[^\s<{`]+)(?(1)\s*(?:```json)?|<｜tool▁sep｜>)'
  writing:
    begin: '<｜tool▁calls▁begin｜>'
    other_begins: ['']
    call: "<｜tool▁call▁begin｜>function<｜tool▁sep｜>NAME\n```json\nARGUMENTS\n```<｜tool▁call▁end｜>"
    between: "\n"
    end: '<｜tool▁calls▁end｜>'

deepseek_v31:
  <<: *deepseek
  marker: '<｜tool▁sep｜>'
  writing:
    begin: '<｜tool▁calls▁begin｜>'
    other_begins: ['']
    call: '<｜tool▁call▁begin｜>NAME<｜tool▁sep｜>ARGUMENTS<｜tool▁call▁end｜>'
    end: '<｜tool▁calls▁end｜>'

# It is before V3.2's, whose marker its template has too.
deepseek_v4: &dsml
  model_types: [deepseek_v4]
  marker: '｜DSML｜ <tool_result>'
  turn_start: '<｜Assistant｜>'
  opens: ['<｜DSML｜invoke']
  around: ['<｜DSML｜tool_calls>', '</｜DSML｜invoke>', '</｜DSML｜tool_calls>']
  name: ' name="(?P<name>[^"<]+)">'
  key: '<｜DSML｜parameter name="(?P<key>[^"<]+)"(?: string="(?:(?P<string>true)|(?P<json>false))")?>'
  writing: &dsml_writing
    begin: "<｜DSML｜tool_calls>\n"
    other_begins: ['']
    call: "<｜DSML｜invoke name=\"NAME\">\nARGUMENTS</｜DSML｜invoke>\n"
    parameter: "<｜DSML｜parameter name=\"KEY\" string=\"false\">VALUE</｜DSML｜parameter>\n"
    string_parameter: "<｜DSML｜parameter name=\"KEY\" string=\"true\">VALUE</｜DSML｜parameter>\n"
    end: '</｜DSML｜tool_calls>'

deepseek_v32:
  <<: *dsml
  model_types: [deepseek_v32]
  marker: '｜DSML｜'
  turn_start: '<｜Assistant｜>|</function_results>'
  around: ['<｜DSML｜function_calls>', '</｜DSML｜invoke>', '</｜DSML｜function_calls>']
  writing:
    <<: *dsml_writing
    begin: "<｜DSML｜function_calls>\n"
    end: '</｜DSML｜function_calls>'

glm:
  model_types: [glm4_moe, glm4_moe_lite, glm_moe_dsa, glm5_next, glm5_next_text]
  marker: '<arg_key>'
  turn_start: '<\|assistant\|>'
  opens: ['<tool_call>']
  around: ['</tool_call>']
  name: '\s*(?P<name>[\w.:/-]+)'
  key: '<arg_key>(?P<key>[^<]*)</arg_key>\s*<arg_value>'
  writing:
    call: '<tool_call>NAMEARGUMENTS</tool_call>'
    parameter: '<arg_key>KEY</arg_key><arg_value>VALUE</arg_value>'

minimax:
  model_types: [minimax_m2]
  marker: '<minimax:tool_call>'
  turn_start: '\]~b\]ai\n'
  opens: ['<invoke name=']
  around: ['<minimax:tool_call>', '</invoke>', '</minimax:tool_call>']
  name: '"(?P<name>[^"<]+)">'
  key: '<parameter name="(?P<key>[^"<]+)">'
  writing:
    begin: "<minimax:tool_call>\n"
    other_begins: ['']
    call: "<invoke name=\"NAME\">\nARGUMENTS</invoke>\n"
    parameter: "<parameter name=\"KEY\">VALUE</parameter>\n"
    end: '</minimax:tool_call>'

minimax_m3:
  model_types: [minimax_m3_vl, minimax_m3_vl_text]
  marker: ']<]minimax[>['
  turn_start: '\]~b\]ai\n'
  opens: [']<]minimax[>[<invoke name=']
  around: [']<]minimax[>[<tool_call>', ']<]minimax[>[</invoke>', ']<]minimax[>[</tool_call>']
  name: '"(?P<name>[^"<]+)">'
  writing:
    reasoning_begin: '<mm:think>'
    reasoning_end: '</mm:think>'
    no_reasoning: '</mm:think>'
    begin: "]<]minimax[>[<tool_call>\n"
    other_begins: ['']
    call: "]<]minimax[>[<invoke name=\"NAME\">ARGUMENTS]<]minimax[>[</invoke>\n"
    namespace: ']<]minimax[>['
    end: ']<]minimax[>[</tool_call>'

# Results are inside the model's turn, which goes on after them.
gemma4:
  model_types: [gemma4, gemma4_text]
  marker: '<|tool_call>call:'
  turn_start: '<\|turn>model\n|<tool_response\|>'
  opens: ['<|tool_call>']
  around: ['<tool_call|>']
  name: '\s*call:(?P<name>[^\s{<]+)'
  writing:
    reasoning_begin: '<|channel>thought'
    reasoning_end: '<channel|>'
    call: '<|tool_call>call:NAMEARGUMENTS<tool_call|>'
    quote: '<|"|>'

# A reply is a series of messages. Here `opens` start a message's header, which says whether it is a call.
harmony:
  model_types: [gpt_oss]
  marker: '<|channel|>'
  turn_start: '<\|start\|>assistant'
  opens: ['<|start|>', '<|channel|>', ' to=functions.']
  around: ['<|message|>', '<|end|>', '<|call|>', '<|return|>']
  name: 'to=functions\.(?P<name>[^\s<]+)'
  efforts: [low, medium, high]
  writing:
    reasoning_begin: '<|channel|>analysis<|message|>'
    reasoning_end: '<|end|><|start|>assistant'
    preamble_begin: '<|channel|>commentary<|message|>'
    answer_begin: '<|channel|>final<|message|>'
    call: '<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>ARGUMENTS'
    between: null  # A turn has one call.
