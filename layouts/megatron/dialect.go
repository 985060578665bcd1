package megatron

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/moeckpt/moeckpt/layouts"
)

// The forms in which a rank stores its experts.
const (
	sequential    = "sequential"
	teGrouped     = "te-grouped"
	legacyGrouped = "legacy-grouped"
)

// The names of an MTP layer's transformer layer. The second is newer, and for torch files only.
const (
	mtpTransformerLayer = "transformer_layer"
	mtpModelLayer       = "mtp_model_layer"
)

const (
	defaultVocabMultiple = 128
	maxVocabMultiple     = 1 << 20
)

// dialect holds the choices, other than the grid, that decide names and shapes.
type dialect struct {
	kind kind
	// te says that Transformer Engine's layer spec is used, not the local one.
	te   bool
	form string
	// vocabMultiple times TP divides the padded vocabulary. 0 is no padding.
	vocabMultiple int
	// extendEP makes tensor ranks deal out whole experts instead of cutting each one.
	extendEP  bool
	mtpModule string
}

func (d dialect) public() layouts.Dialect {
	public := layouts.Dialect{Impl: "local", Experts: d.form, VocabMultiple: d.vocabMultiple}
	if d.te {
		public.Impl = "te"
	}
	if d.extendEP {
		public.TPExtendEP = &d.extendEP
	}
	return public
}

func (d dialect) paddedVocab(vocab, tp int) int {
	if d.vocabMultiple == 0 {
		return vocab
	}
	return ceilDiv(vocab, d.vocabMultiple*tp) * d.vocabMultiple * tp
}

func defaultDialect(k kind) dialect {
	d := dialect{kind: k, te: true, form: teGrouped, vocabMultiple: defaultVocabMultiple, mtpModule: mtpTransformerLayer}
	switch k {
	case kindTorch:
		d.mtpModule = mtpModelLayer
	case kindMindSpeed:
		d.te, d.form, d.vocabMultiple = false, sequential, 0
	}
	return d
}

// with applies what the user named. A choice that was not named gives way to one that was.
func (d dialect) with(asked layouts.Dialect) (dialect, error) {
	impl, form := strings.ToLower(asked.Impl), strings.ToLower(asked.Experts)
	switch {
	case !slices.Contains([]string{"", "local", "te"}, impl):
		return d, fmt.Errorf("unknown --impl %q; valid: local te", asked.Impl)
	case !slices.Contains([]string{"", sequential, teGrouped, legacyGrouped}, form):
		return d, fmt.Errorf("unknown --experts %q; valid: %s %s %s", asked.Experts, sequential, teGrouped, legacyGrouped)
	case asked.VocabMultiple < 0 || asked.VocabMultiple > maxVocabMultiple:
		return d, fmt.Errorf("--vocab-multiple %d is out of range; valid: 1 to %d", asked.VocabMultiple, maxVocabMultiple)
	}
	d.form, d.vocabMultiple = cmp.Or(form, d.form), cmp.Or(asked.VocabMultiple, d.vocabMultiple)
	if impl != "" {
		d.te = impl == "te"
	}
	if asked.TPExtendEP != nil {
		d.extendEP = *asked.TPExtendEP
	}
	if form == "" {
		switch {
		case d.extendEP:
			d.form = legacyGrouped
		case d.form == teGrouped && !d.te:
			d.form = sequential
		case d.form == legacyGrouped && d.te && d.kind == kindMindSpeed:
			d.form = teGrouped
		}
	} else if asked.TPExtendEP == nil && form != legacyGrouped {
		d.extendEP = false
	}
	if impl == "" && (d.form == teGrouped || d.form == legacyGrouped && d.kind == kindMindSpeed) {
		d.te = d.form == teGrouped
	}
	if d.form == legacyGrouped {
		d.mtpModule = mtpTransformerLayer
	}
	return d, nil
}

// check refuses a dialect that the framework lacks, or that cannot hold these experts.
func (d dialect) check(arch *architecture) error {
	switch {
	case d.form == teGrouped && !d.te:
		return fmt.Errorf("--experts %s needs --impl te; with --impl local use %s", teGrouped, sequential)
	case d.kind == kindMindSpeed && d.te && (d.form == legacyGrouped || len(arch.MTP) > 0):
		return fmt.Errorf("MindSpeed has neither %s experts nor MTP layers under --impl te; use --impl local", legacyGrouped)
	case d.extendEP && d.form != legacyGrouped:
		return fmt.Errorf("--tp-extend-ep needs --experts %s", legacyGrouped)
	case d.form == legacyGrouped && arch.moe.Bias:
		return fmt.Errorf("--experts %s cannot hold the experts' biases; use %s or %s", legacyGrouped, teGrouped, sequential)
	}
	return nil
}

// foundDialect tells the dialect from the stored names, which are surer than args: the local spec
// ignores --moe-grouped-gemm. The names of a torch_dist checkpoint do not show it.
func foundDialect(k kind, a *args, stored stateDicts) dialect {
	d := dialect{
		kind: k, form: sequential, mtpModule: mtpTransformerLayer,
		te:            stored.find(".layer_norm_weight") != nil,
		vocabMultiple: a.size("make_vocab_size_divisible_by", defaultDialect(k).vocabMultiple, maxVocabMultiple),
		extendEP:      a.on("moe_tp_extend_ep"),
	}
	if k == kindDist {
		d.te = a.text("transformer_impl", "") != "local"
	}
	switch {
	case stored.find(".experts.linear_fc1.weight0") != nil, k == kindDist && d.te && a.on("moe_grouped_gemm"):
		d.te, d.form = true, teGrouped
	case stored.find(".experts.weight1") != nil:
		d.form = legacyGrouped
	}
	if stored.find("."+mtpModelLayer+".self_attention.linear_proj.weight") != nil {
		d.mtpModule = mtpModelLayer
	}
	return d
}
