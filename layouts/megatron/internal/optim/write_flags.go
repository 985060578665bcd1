package optim

import (
	"fmt"
	"regexp"
	"strings"

	"github.com/moeckpt/moeckpt/layouts/megatron/internal/args"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/cond"
	"github.com/moeckpt/moeckpt/tensor"
)

// runSettings are those that a resumed run must repeat. "key=value" names Megatron's default, which needs no flag.
const runSettings = `seed=1234 seq_length global_batch_size rampup_batch_size step_batch_size_schedule train_iters train_samples
	lr min_lr=0 decoupled_lr decoupled_min_lr lr_decay_style lr_decay_iters lr_decay_samples
	lr_wsd_decay_style=exponential lr_wsd_decay_iters lr_wsd_decay_samples
	lr_warmup_iters=0 lr_warmup_samples=0 lr_warmup_fraction lr_warmup_init=0 use_checkpoint_opt_param_scheduler=false
	weight_decay weight_decay_incr_style=constant start_weight_decay end_weight_decay apply_wd_to_qk_layernorm=false no_weight_decay_cond_type
	adam_beta1 adam_beta2 adam_eps clip_grad
	loss_scale initial_loss_scale=4294967296 min_loss_scale=1 loss_scale_window=1000 hysteresis=2`

// plainWords matches the values that are safe in a shell script, which are also at most maxWordsLength long.
var plainWords = regexp.MustCompile(`^[\w.:+ -]+$`)

const maxWordsLength = 400

// isDerived reports whether Megatron worked a setting out from others, and refuses it beside them.
func (r *Run) isDerived(key string) bool {
	switch key {
	case "train_iters", "lr_decay_iters":
		return r.args["train_samples"] != nil
	case "global_batch_size":
		return r.args["step_batch_size_schedule"] != nil
	case "start_weight_decay", "end_weight_decay":
		return r.args["weight_decay_incr_style"] == "constant"
	}
	return false
}

// Describe adds the args and the flags with which the run resumes.
func (w *Writer) Describe(s *args.Settings) {
	dtype := w.model.dtype()
	s.Flag("--bf16", dtype == tensor.BF16)
	s.Flag("--fp16", dtype == tensor.F16)
	s.Record("accumulate_allreduce_grads_in_fp32", w.float32Gradients())
	s.Flag("--grad-reduce-in-bf16", dtype == tensor.BF16 && !w.float32Gradients())
	s.Flag("--accumulate-allreduce-grads-in-fp32", dtype == tensor.F16 && w.float32Gradients())
	s.Add("use_distributed_optimizer", w.Form != Plain)
	s.Record("dist_ckpt_optim_fully_reshardable", w.Form == Named)
	w.describeBuckets(s)

	for entry := range strings.FieldsSeq(runSettings) {
		key, standard, _ := strings.Cut(entry, "=")
		value := w.args[key]
		if value == nil {
			continue
		}
		s.Record(key, value)
		switch words := asText(value); {
		case words == standard || w.isDerived(key) || len(words) > maxWordsLength || !plainWords.MatchString(words):
		case items(value) != nil:
			s.Flags = append(s.Flags, args.FlagName(key)+" "+words)
		default:
			s.Flag(args.FlagName(key), cond.Pick[any](value == true, true, words))
		}
	}
	for _, key := range SampleCounters {
		s.Record(key, w.Count(key))
	}
	s.Record("no_save_optim", false)
	s.Record("no_save_rng", true)
	s.Flag("--no-load-rng", true)
}

// describeBuckets names the size even if it was Megatron's default, which would change with DP.
func (w *Writer) describeBuckets(s *args.Settings) {
	b, add := w.bucketing, cond.Pick(w.IsFlat(), s.Add, s.Record)
	add("overlap_grad_reduce", b.size > 0)
	add("ddp_num_buckets", args.If(b.count > 0, b.count))
	bySize := b.size > 0 && b.count == 0
	sizeMatters := w.IsFlat() || w.args["ddp_bucket_size"] != nil || b.size != defaultBucketSize(1)
	add("ddp_bucket_size", args.If(bySize && sizeMatters, b.size))
	s.Record("overlap_param_gather_with_optimizer_step", false)
}

// Comments tell the reader of the flags file what resumes, and what must not change.
func (w *Writer) Comments() []string {
	g, hasLimit := w.model.Grid, w.bucketing.size > 0
	return cond.Texts(
		fmt.Sprintf("It resumes after iteration %d and %d samples, with Adam's state and the schedule, at any DP. Do not add --finetune.",
			w.iteration, w.Count("consumed_train_samples")),
		"Random state cannot be resharded, and is not carried: dropout and router jitter start again from --seed.",
		"Keep the rates and the global batch size: Megatron checks the schedule and the parameter groups against them.",
		cond.Text(len(w.frozen) > 0, "Freeze the same parameters again: "+w.describeFrozen()+"."),
		cond.Text(w.dist && !w.IsFlat() && w.links == 1, "Any grid loads it that has EP 1 and ETP equal to TP."),
		cond.Text(w.dist && !w.IsFlat() && w.links == 2, "Any grid loads it that has EP above 1 or, from release 0.19 on, ETP other than TP."),
		cond.Text(w.Form == Buckets, "Keep the grid, --transformer-impl and --moe-grouped-gemm: the optimizer's buffers have no names, and can load wrongly in silence."),
		cond.Text(w.IsFlat(), "The buffers depend on the buckets, so "+cond.Pick(hasLimit, "keep --overlap-grad-reduce and its size.", "do not add --overlap-grad-reduce.")),
		cond.Text(w.links == 2 && g.EP == 1, "The experts have an optimizer of their own, which at EP 1 needs release 0.19 or later."),
		cond.Text(w.Form == Named || w.Form == Buckets, "This form of the state needs release 0.15 or later."),
		cond.Text(w.Form == Plain, "The parameter groups are in the order of release 0.16 and later."),
	)
}

// Warnings say where the run cannot go on with its old flags.
func (w *Writer) Warnings() []string {
	return cond.Texts(
		cond.Text(!w.dist, "random state is not carried, so resume with --no-load-rng; without it Megatron exits before the first step"),
		cond.Text(len(w.frozen) > 0, w.describeFrozen()+"; the output has no state for them either, so freeze them again when resuming"),
		cond.Text(w.form == Plain && w.Form != Plain,
			"the run had the plain optimizer, and this state needs --use-distributed-optimizer; --optimizer-form plain keeps it as it was"),
	)
}
