package megatron

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/args"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/blocks"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/cond"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/disk"
)

func init() {
	args.Map(`make_vocab_size_divisible_by transformer_impl moe_grouped_gemm moe_use_legacy_grouped_gemm moe_tp_extend_ep
		moe_single_grouped_weight moe_single_grouped_bias`)
}

const (
	defaultVocabMultiple = 128
	maxVocabMultiple     = 1 << 20
)

func publicDialect(d blocks.Dialect, arch *blocks.Architecture) layouts.Dialect {
	public := layouts.Dialect{Impl: cond.Pick(d.TE, "te", "local"), Experts: cond.Text(arch.MoE.Experts > 0, d.Form), VocabMultiple: d.VocabMultiple}
	if d.ExtendEP {
		public.TPExtendEP = &d.ExtendEP
	}
	if d.Numbered && arch.StacksLayers() {
		public.LayerKeys = numberedKeys
	}
	return public
}

func (l *layout) defaultDialect() blocks.Dialect {
	d := l.dialect
	d.Dist, d.MTPModule = l.dist, cond.Pick(l.mtpVaries(), blocks.MTPModelLayer, blocks.MTPTransformerLayer)
	return d
}

// chooseDialect applies to d what the user named. A choice that was not named gives way to one that was.
func (l *layout) chooseDialect(d blocks.Dialect, asked layouts.Dialect) (blocks.Dialect, error) {
	impl, form := strings.ToLower(asked.Impl), strings.ToLower(asked.Experts)
	switch {
	case !slices.Contains([]string{"", "local", "te"}, impl):
		return d, fmt.Errorf("unknown --impl %q; valid: local te", asked.Impl)
	case !slices.Contains([]string{"", blocks.Sequential, blocks.TEGrouped, blocks.LegacyGrouped}, form):
		return d, fmt.Errorf("unknown --experts %q; valid: %s %s %s", asked.Experts, blocks.Sequential, blocks.TEGrouped, blocks.LegacyGrouped)
	case asked.VocabMultiple < 0 || asked.VocabMultiple > maxVocabMultiple:
		return d, fmt.Errorf("--vocab-multiple %d is out of range; valid: 1 to %d", asked.VocabMultiple, maxVocabMultiple)
	}
	d.Form, d.VocabMultiple = cmp.Or(form, d.Form), cmp.Or(asked.VocabMultiple, d.VocabMultiple)
	if impl != "" {
		d.TE = impl == "te"
	}
	if asked.TPExtendEP != nil {
		d.ExtendEP = *asked.TPExtendEP
	}
	if form == "" {
		switch {
		case d.ExtendEP:
			d.Form = blocks.LegacyGrouped
		case d.Form == blocks.TEGrouped && !d.TE:
			d.Form = blocks.Sequential
		case d.Form == blocks.LegacyGrouped && d.TE && l.legacyIsLocal:
			d.Form = blocks.TEGrouped
		}
	} else if asked.TPExtendEP == nil && form != blocks.LegacyGrouped {
		d.ExtendEP = false
	}
	if impl == "" && (d.Form == blocks.TEGrouped || d.Form == blocks.LegacyGrouped && l.legacyIsLocal) {
		d.TE = d.Form == blocks.TEGrouped
	}
	if d.Form == blocks.LegacyGrouped {
		d.MTPModule = blocks.MTPTransformerLayer
	}
	return d, nil
}

// checkDialect refuses choices that do not go together, or that cannot hold these experts.
func checkDialect(d blocks.Dialect, arch *blocks.Architecture) error {
	switch {
	case !d.TE && arch.NeedsTE() != "":
		return fmt.Errorf("the local layer spec has no %s; it needs --impl te, and --experts %s or %s", arch.NeedsTE(), blocks.TEGrouped, blocks.Sequential)
	case d.Form == blocks.TEGrouped && !d.TE:
		return fmt.Errorf("--experts %s needs --impl te; with --impl local use %s", blocks.TEGrouped, blocks.Sequential)
	case d.ExtendEP && d.Form != blocks.LegacyGrouped:
		return fmt.Errorf("--tp-extend-ep needs --experts %s", blocks.LegacyGrouped)
	case d.Form == blocks.LegacyGrouped && arch.MoE.Bias:
		return fmt.Errorf("--experts %s cannot hold the experts' biases; use %s or %s", blocks.LegacyGrouped, blocks.TEGrouped, blocks.Sequential)
	}
	return nil
}

// foundDialect tells the dialect from the stored names, which are surer than args: the local spec
// ignores --moe-grouped-gemm. The names of a torch_dist checkpoint do not show it.
func (l *layout) foundDialect(a *args.Args, stored disk.States) blocks.Dialect {
	d := blocks.Dialect{
		Dist: l.dist, Form: blocks.Sequential, MTPModule: blocks.MTPTransformerLayer,
		TE:            stored.Find(".layer_norm_weight") != nil,
		VocabMultiple: a.Size("make_vocab_size_divisible_by", l.dialect.VocabMultiple, maxVocabMultiple),
		ExtendEP:      a.On("moe_tp_extend_ep"),
	}
	if l.dist {
		d.TE, d.Numbered = a.Text("transformer_impl", "") != "local", stored[0].HasPrefix("decoder.layers.0.")
	}
	switch {
	case stored.Find(".experts.linear_fc1.weight0") != nil, l.dist && d.TE && a.On("moe_grouped_gemm"):
		d.TE, d.Form = true, blocks.TEGrouped
	case stored.Find(".experts.weight1") != nil:
		d.Form = blocks.LegacyGrouped
	}
	const mixer = "." + blocks.MTPModelLayer + ".self_attention."
	if stored.Find(mixer+"linear_proj.weight") != nil || stored.Find(mixer+"out_proj.weight") != nil || stored.Find(disk.HybridFinalNormName) != nil && !l.dist {
		d.MTPModule = blocks.MTPModelLayer
	}
	return d
}
