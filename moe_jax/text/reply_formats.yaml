# How each family writes its reasoning and its tool calls.
#
# model_types  The families that use it. Of a family's several, the one whose `marker` is in the chat template is taken.
# turn_start   A pattern for the end of a prompt, before any part of the reply that the template writes.
# opens        The tags that start a call. It runs to the next tag that is not inside one of its values.
# around       The other tags that stand before, between and after calls. Models leave some out.
# name         A pattern for what follows such a start, up to the arguments. Without one, a call is a JSON object with a
#              name and arguments, or a list of those.
# key          A pattern for what comes before each value, if the arguments are not JSON.
# efforts      The values of `reasoning_effort` that the model knows, if its template would pass on any.
# writing      The same reply as text, to make a grammar from. A call has a NAME, ARGUMENTS, and perhaps its INDEX.
#              With a `parameter`, the arguments are one for each KEY and VALUE, and a string is written as it is.
#              `other_begins` are what models also write in place of `begin`.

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
  model_types: [qwen3_moe, qwen3_next, qwen3_5_moe, qwen3_5_moe_text]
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
  model_types: [kimi_k2, kimi_k25]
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

deepseek_v32:
  model_types: [deepseek_v32]
  marker: '｜DSML｜'
  turn_start: '<｜Assistant｜>|</function_results>'
  opens: ['<｜DSML｜invoke']
  around: ['<｜DSML｜function_calls>', '</｜DSML｜invoke>', '</｜DSML｜function_calls>']
  name: ' name="(?P<name>[^"<]+)">'
  key: '<｜DSML｜parameter name="(?P<key>[^"<]+)"(?: string="(?P<string>true|false)")?>'
  writing:
    begin: "<｜DSML｜function_calls>\n"
    other_begins: ['']
    call: "<｜DSML｜invoke name=\"NAME\">\nARGUMENTS</｜DSML｜invoke>\n"
    parameter: "<｜DSML｜parameter name=\"KEY\" string=\"false\">VALUE</｜DSML｜parameter>\n"
    string_parameter: "<｜DSML｜parameter name=\"KEY\" string=\"true\">VALUE</｜DSML｜parameter>\n"
    end: '</｜DSML｜function_calls>'

glm:
  model_types: [glm4_moe, glm4_moe_lite, glm_moe_dsa]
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
