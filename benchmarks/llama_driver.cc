// Obeys the commands of engines.py through llama.cpp, or with -DIK_LLAMA through ik_llama.cpp. It takes their usual flags.
// Their own benchmarks choose their own tokens, and ik_llama.cpp's are all 0, so that a batch shares a few experts.
//
// With ROUTING_FOLDER in the environment, each router's inputs and choices are appended to files there.
#include <sys/resource.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <iostream>
#include <string>
#include <vector>

#include "common.h"
#include "llama.h"

struct Token {
  int id, position, sequence;
  bool scored;
};

#ifdef IK_LLAMA
using Params = gpt_params;
using Verdict = int;
bool parse(int count, char** arguments, Params& params) { return gpt_params_parse(count, arguments, params); }
const char* path_of(const Params& params) { return params.model.c_str(); }
void clear_cache(llama_context* context) { llama_kv_cache_clear(context); }

int process(llama_context* context, const std::vector<Token>& tokens) {
  llama_batch batch = llama_batch_init(tokens.size(), 0, 1);
  for (Token token : tokens) common_batch_add(batch, token.id, token.position, {token.sequence}, token.scored);
  int status = llama_decode(context, batch);
  llama_batch_free(batch);
  return status;
}
#else
#include "arg.h"
using Params = common_params;
using Verdict = bool;
bool parse(int count, char** arguments, Params& params) {
  return common_params_parse(count, arguments, params, LLAMA_EXAMPLE_BENCH);
}
const char* path_of(const Params& params) { return params.model.path.c_str(); }
void clear_cache(llama_context* context) { llama_memory_clear(llama_get_memory(context), false); }

int process(llama_context* context, const std::vector<Token>& tokens) {
  static common_batch batch(context);
  batch.clear();
  for (Token token : tokens) batch.add(token.id, token.position, token.sequence, token.scored);
  return llama_process(context, LLAMA_PROCESS_TYPE_DECODE, batch.get_sub_batch(0, batch.size()));
}
#endif

Verdict record_routing(ggml_tensor* tensor, bool is_asking, void* folder) {
  std::string name = tensor->name;
  bool wanted = (name.starts_with("ffn_norm-") || name.starts_with("ffn_moe_topk-")) && name.find(' ') == name.npos;
  if (is_asking) return wanted;
  std::ofstream file(static_cast<char*>(folder) + ("/" + name), std::ios::binary | std::ios::app);
  for (int row = 0; row < tensor->ne[1]; row++) {
    file.write(static_cast<char*>(tensor->data) + row * tensor->nb[1], tensor->ne[0] * tensor->nb[0]);
  }
  return file.good();
}

// The time, and the bytes read from disk so far.
std::string mark() {
  rusage usage;
  getrusage(RUSAGE_SELF, &usage);
  return "[" + std::to_string(ggml_time_us() / 1e6) + "," + std::to_string(usage.ru_inblock * 512) + "]";
}

int main(int count, char** arguments) {
  Params params;
  if (!parse(count, arguments, params)) return 1;
  if ((params.cb_eval_user_data = std::getenv("ROUTING_FOLDER"))) params.cb_eval = record_routing;
  llama_backend_init();
  llama_numa_init(params.numa);
  llama_model* model = llama_model_load_from_file(path_of(params), common_model_params_to_llama(params));
  llama_context* context = model ? llama_init_from_model(model, common_context_params_to_llama(params)) : nullptr;
  if (!context) return 1;
  int vocabulary = llama_vocab_n_tokens(llama_model_get_vocab(model));

  std::vector<Token> tokens;  // The next step's.
  for (std::string command; std::cin >> command;) {
    int batch, length, steps;
    std::cin >> steps;
    if (command == "begin") {
      std::cin >> batch >> length;
      tokens.clear();
      for (int i = 0, id; i < batch * length && std::cin >> id; i++) {
        tokens.push_back({id, i % length, i / length, i % length == length - 1});
      }
      clear_cache(context);
      continue;
    }
    std::string marks = mark(), chosen;
    for (int step = 0; step < steps; step++) {
      if (process(context, tokens)) return 1;
      std::vector<Token> next;
      for (size_t i = 0; i < tokens.size(); i++) {
        if (!tokens[i].scored) continue;
        float* logits = llama_get_logits_ith(context, i);
        int id = std::max_element(logits, logits + vocabulary) - logits;
        next.push_back({id, tokens[i].position + 1, tokens[i].sequence, true});
        chosen += (chosen.empty() ? "" : ",") + std::to_string(id);
      }
      tokens = next;
      marks += "," + mark();
    }
    std::printf("\n{\"marks\": [%s], \"tokens\": [%s]}\n", marks.c_str(), chosen.c_str());
    std::fflush(stdout);
  }
}
