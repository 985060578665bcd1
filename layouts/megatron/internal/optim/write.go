package optim

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/moeckpt/moeckpt/formats/pickle"
	"github.com/moeckpt/moeckpt/internal/torchtype"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/cond"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/tensor"
)

// Writer lays out a run's state for a target. Its methods may be called at once.
type Writer struct {
	*Run
	// Form is the one that is written.
	Form string

	model     *Model
	dist      bool
	links     int
	bucketing bucketing
	// expertBiases says that the experts' link has a group with no weight decay.
	expertBiases bool
}

// NewWriter shapes the chain for the model's grid. form and dp are what the user named, if anything.
func NewWriter(run *Run, m Model, dist bool, form string, dp int) (*Writer, error) {
	w := &Writer{Run: run, model: &m, dist: dist, links: 1, bucketing: run.bucketing}
	m.findUntrained()
	valid := cond.Pick(dist, []string{Named, Buckets, Plain}, []string{Distributed, Plain})
	usual := cond.Pick(run.form == Plain && !dist, Plain, valid[0])
	if w.Form = cmp.Or(strings.ToLower(form), usual); !slices.Contains(valid, w.Form) {
		return nil, fmt.Errorf("--optimizer-form %s does not apply to this layout; valid: %s", form, strings.Join(valid, " "))
	}
	if len(run.frozen) > 0 && w.Form != Named {
		return nil, fmt.Errorf("%s, and only named state can leave them out; use --to megatron-dist --optimizer-form %s", run.describeFrozen(), Named)
	}
	if w.Form == Plain && run.hasCustomGroups() {
		return nil, fmt.Errorf("%w; use --optimizer-form %s", errCustomGroups, valid[0])
	}
	for i := range len(m.Spec.Layers) + len(m.Spec.MTP) {
		if moe, g := m.Spec.Layer(i).MoE, m.Grid; moe.Experts > 0 && (g.EP > 1 || g.ETP != g.TP) {
			w.links, w.expertBiases = 2, moe.Bias
		}
	}
	if dp > 0 && w.bucketing.size > 0 && run.args["ddp_bucket_size"] == nil {
		context, _ := run.args["context_parallel_size"].(int)
		w.bucketing.size = defaultBucketSize(dp * max(context, 1))
	}
	return w, nil
}

// IsPlain reports whether the state was read from a run without the distributed optimizer.
func (r *Run) IsPlain() bool { return r.form == Plain }

// IsFlat reports whether the form follows the grid, the layer spec and the size of the buckets.
func (w *Writer) IsFlat() bool { return w.Form == Buckets || w.Form == Distributed }

// AddCommon adds what every top-level dictionary holds.
func (w *Writer) AddCommon(root *pickle.Dict) {
	if len(w.scheduler) > 0 {
		root.Set("opt_param_scheduler", sortedDict(w.scheduler))
	}
	root.Set(FlopsKey, w.flops)
}

// settings returns Adam's state dict of a link, with no tensors yet.
func (w *Writer) settings(link int) *pickle.Dict {
	groups := list()
	for _, g := range w.groupsOf(link, w.expertBiases) {
		groups.Items = append(groups.Items, w.pickled(g, link))
	}
	return dict("param_groups", groups)
}

// wrap returns the link that holds Adam's state dict.
func (w *Writer) wrap(adam *pickle.Dict) *pickle.Dict {
	switch dtype := w.model.dtype(); {
	case w.Form == Plain && dtype == tensor.F32:
		return adam
	case w.scaler != nil || dtype == tensor.F16:
		return dict("optimizer", adam, "grad_scaler", w.pickledScaler())
	default:
		return dict("optimizer", adam)
	}
}

// countsByParameter reports whether the run had torch's own Adam, which keeps the step with the moments.
// The fused ones refuse a step there.
func (w *Writer) countsByParameter() bool { return w.groups[0]["bias_correction"] == nil }

// float32Gradients is Megatron's default for bf16, and not for fp16.
func (w *Writer) float32Gradients() bool {
	if set, recorded := w.args["accumulate_allreduce_grads_in_fp32"].(bool); recorded {
		return set
	}
	return w.model.dtype() != tensor.F16
}

// dtypes returns those of a buffer's weights and gradients, by which Megatron looks it up.
func (w *Writer) dtypes(b buffer) pickle.Tuple {
	named := func(dtype tensor.DType) any { return pickle.Global{Module: "torch", Name: torchtype.Name(dtype)} }
	return pickle.Tuple{named(b.dtype), named(cond.Pick(w.float32Gradients(), tensor.F32, b.dtype))}
}

func (w *Writer) buffers(s share, link int) []buffer {
	return pack(s.ofLink(link, w.links), w.bucketing.bucketLimit(s))
}

// namedKey returns what precedes a weight's key in the key of one of its states.
func (w *Writer) namedKey(state model.State) string {
	return namedPrefix + cond.Pick(w.Form == Plain && state == model.Master, plainMaster, stateKey(state)) + "."
}
