#include "frontend/script/segment_programs.h"

#include <algorithm>

#include "base/add_once.h"
#include "base/effort.h"
#include "base/scoped.h"
#include "engine/aten/input_grouper.h"
#include "engine/aten/tensors.h"
#include "engine/lower/trial.h"
#include "engine/replay/background_program.h"
#include "engine/weights/paged_storage.h"
#include "frontend/script/script_run.h"

namespace respool {
namespace {

// Recording and planning a segment takes about as long as this many runs of its program save.
constexpr int64_t kUsesThatRepay = 8;
// Unless one call repays it, a program waits until its size has come this often.
constexpr int64_t kSightingsThatRepay = 48;
// A form whose kernels differ for each size, as where the length of a row varies, soon stops trying.
constexpr int64_t kFreeSlowBuilds = 12;
constexpr int64_t kQuickBuildsPerSlow = 4;

PlanOptions options_for_segments() { return {.fold_constants = false, .streams = 1, .extents = Extents::Variable}; }

// 0 on the CPU, where a kernel's sizes are part of it.
size_t hash_of_kernels(const Program& program) {
  size_t hash = 0;
  for (const ReadyKernel& kernel : program.kernels()) {
    if (!kernel.code()) return 0;
    mix(hash, kernel.code());
  }
  return hash;
}

at::Tensor view_as_laid_out(const at::Tensor& base, const at::Tensor& like) {
  return base.as_strided(like.sizes(), like.strides(), like.storage_offset());
}

}  // namespace

SegmentPrograms::SegmentPrograms(const Script& script, bool in_background) : in_background_(in_background) {
  for (const Segment& segment : script.segments) {
    if (segment.form == std::ssize(forms_)) forms_.emplace_back();
    ++forms_[segment.form].uses;
  }
}

std::optional<bool> SegmentPrograms::run(const Segment& segment, ScriptRun& run) {
  constexpr size_t kUsualWords = 64;
  Key key;
  key.reserve(kUsualWords);
  key.push_back(segment.form);
  InputGrouper grouper;
  for (const Register source : segment.inputs) {
    PyObject* value = run.values()[source].ptr();
    if (is_number(value)) {
      key.push_back(reinterpret_cast<int64_t>(Py_TYPE(value)));
      append_number(value, key);
      continue;
    }
    if (!is_tensor_type(Py_TYPE(value)) || unsupported_kind(tensor_of(value)) || is_paged(tensor_of(value)))
      return std::nullopt;
    append_layout(value, key);
    grouper.add(tensor_of(value), false);
  }
  const std::vector<Input> inputs = grouper.finish(key);

  // Other threads run during a kernel, and may evict these.
  const std::shared_ptr<Size> size = find_size(forms_[segment.form], std::move(key));
  if (!size) return std::nullopt;
  if (is_worth_building(forms_[segment.form], *size)) return record(segment, run, inputs, *size);
  const std::shared_ptr<const Built> built = size->built;
  if (!built) return std::nullopt;
  fused_runs_ += !built->program.kernels().empty();
  return run_built(*built, segment, run, inputs);
}

// Null for a size that is not yet worth a program. One that comes for the first time evicts none that is kept: that
// would lose the sizes that do come again, and leave holes all over the heap.
std::shared_ptr<SegmentPrograms::Size> SegmentPrograms::find_size(const Form& form, Key key) {
  if (const std::shared_ptr<Size>* kept = sizes_.find(key)) return *kept;
  if (const std::shared_ptr<Size>* passing = passing_sizes_.find(key)) return *passing;
  const size_t hash = WordsHash()(key);
  int64_t* known = sightings_.find(hash);
  const int64_t sightings = ++(known ? *known : sightings_.put(hash, 0));
  if (form.uses < kUsesThatRepay && sightings < kSightingsThatRepay) return nullptr;
  return (sightings > 1 || sizes_.size() < kMaxSizes ? sizes_ : passing_sizes_)
      .put(std::move(key), std::make_shared<Size>());
}

bool SegmentPrograms::is_worth_building(Form& form, Size& size) {
  if (size.is_final) return false;
  if (form.preparing && form.preparing->is_done()) form.preparing.reset();
  ++size.sightings;
  return !size.built || (size.sightings >= kSightingsThatRepay && is_worth_fusing(form, size));
}

bool SegmentPrograms::is_worth_fusing(const Form& form, const Size& size) {
  const int64_t excess = form.slow_builds - kFreeSlowBuilds - form.quick_builds / kQuickBuildsPerSlow;
  return !form.preparing && (excess <= 0 || size.sightings >= kSightingsThatRepay << std::min<int64_t>(excess, 20));
}

bool SegmentPrograms::record(const Segment& segment, ScriptRun& run, std::span<const Input> inputs, Size& size) {
  Recorder recorder(
      inputs, [] { return Site{}; }, nullptr, Recorder::Source::Script);
  if (!run.run_unfused(segment, recorder)) return false;
  recorder.stop();
  size.is_final = true;

  std::vector<Output> outputs;
  std::vector<at::Tensor> expected;
  for (const Register target : segment.outputs) {
    const py::object& value = run.values()[target];
    Output& output = outputs.emplace_back();
    if (is_number(value.ptr())) {
      output.number = value;
      continue;
    }
    const at::Tensor& tensor = expected.emplace_back(tensor_of(value.ptr()));
    const std::optional<size_t> index = recorder.add_output(tensor);
    if (!index) return true;
    output.view = recorder.recording().outputs[*index];
    for (size_t i = 0; i < segment.inputs.size(); ++i) {
      PyObject* input = run.values()[segment.inputs[i]].ptr();
      if (is_number(input) || !tensor_of(input).is_alias_of(tensor)) continue;
      const at::Tensor& viewed = tensor_of(input);
      if (viewed.key_set() != tensor.key_set() || viewed.dtype() != tensor.dtype() ||
          viewed.requires_grad() != tensor.requires_grad() || tensor.is_view() == tensor.is_inference()) {
        return true;
      }
      output.input = static_cast<int>(i);
    }
    if (output.input >= 0) continue;
    if (tensor.requires_grad() || (tensor.is_view() && tensor._base().dtype() != tensor.dtype())) return true;
    if (tensor.is_view()) output.base = recorder.find(at::Tensor(tensor._base()));
  }
  const Tape& tape = recorder.recording().tape;
  const auto is_state = [](const Buffer& buffer) { return buffer.kind == Buffer::Kind::State; };
  const auto is_plain = [](const Op& op) { return !op.traits.host_read && !op.traits.random; };
  if (recorder.fallback_reason() || !recorder.recording().casts.empty() ||
      std::ranges::any_of(tape.buffers, is_state) || !std::ranges::all_of(tape.ops, is_plain)) {
    return true;
  }

  Form& form = forms_[segment.form];
  try {
    Program program = build(recorder.take(), form, size);
    for (const FailedTrial& trial : program.failed_trials()) add_once(failed_trials_, trial);
    const size_t kernels = hash_of_kernels(program);
    const bool is_trusted = program.kernels().empty() || form.checked.contains(kernels);
    if (!program.changed_buffers().empty() || (!is_trusted && !gives_same_bits(program, inputs, expected))) {
      size.is_final = true;
      return true;
    }
    if (kernels != 0) form.checked.insert(kernels);
    size.built = std::make_shared<Built>(Built{std::move(program), std::move(outputs)});
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the segment runs as it is at this size
  }
  return true;
}

Program SegmentPrograms::build(Recording recording, Form& form, Size& size) const {
  if (is_worth_fusing(form, size)) {
    try {
      const Scoped effort(thread_effort(), Effort::ReadyOnly);
      Program program(recording, options_for_segments());
      ++form.quick_builds;
      return program;
    } catch (const NotReady&) {
      ++form.slow_builds;
    }
    if (!in_background_) {
      const py::gil_scoped_release unlocked;
      return {std::move(recording), options_for_segments()};
    }
    form.preparing = prepare_kernels_in_background(recording, options_for_segments());
  }
  size.is_final = false;
  size.sightings = 0;
  return {std::move(recording), options_for_segments(), "its kernels are not ready"};
}

bool SegmentPrograms::gives_same_bits(const Program& program, std::span<const Input> inputs,
                                      std::span<const at::Tensor> expected) {
  const py::gil_scoped_release unlocked;
  Frame frame = program.frame(inputs);
  frame.poison();
  return program.run(frame).done() &&
         std::ranges::equal(program.outputs(), expected, [&](const View& view, const at::Tensor& tensor) {
           return same_but_for_nans(frame.tensor(view), tensor);
         });
}

bool SegmentPrograms::run_built(const Built& built, const Segment& segment, ScriptRun& run,
                                std::span<const Input> inputs) {
  Frame frame = built.program.frame(inputs);
  if (const py::gil_scoped_release unlocked; !built.program.run(frame, run.backup()).done()) return false;
  // Outputs on one buffer are views of one tensor, as they would be in eager.
  c10::SmallVector<std::pair<BufferId, at::Tensor>, 4> bases;
  const auto base_with = [&](const View& view) {
    const auto found = std::ranges::find(bases, view.buffer, &std::pair<BufferId, at::Tensor>::first);
    return found != bases.end() ? found->second : bases.emplace_back(view.buffer, frame.tensor(view)).second;
  };
  for (size_t i = 0; i < built.outputs.size(); ++i) {
    const Output& output = built.outputs[i];
    py::object& target = run.values()[segment.outputs[i]];
    if (output.number) {
      target = output.number;
    } else if (output.input >= 0) {
      target = wrap(
          view_as_laid_out(tensor_of(run.values()[segment.inputs[output.input]].ptr()), frame.tensor(output.view)));
    } else if (output.base) {
      target = wrap(view_as_laid_out(base_with(*output.base), frame.tensor(output.view)));
    } else {
      const at::Tensor tensor = frame.tensor(output.view);
      if (std::ranges::count(bases, output.view.buffer, &std::pair<BufferId, at::Tensor>::first) == 0)
        bases.emplace_back(output.view.buffer, tensor);
      target = wrap(tensor);
    }
  }
  return true;
}

}  // namespace respool
