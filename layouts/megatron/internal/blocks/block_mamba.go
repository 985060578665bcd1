package blocks

import (
	"fmt"

	"github.com/moeckpt/moeckpt/layouts/megatron/internal/args"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/cond"
	"github.com/moeckpt/moeckpt/model"
)

func init() {
	register(model.MambaBlock, &kind{
		keys: "mamba_num_heads mamba_head_dim mamba_num_groups mamba_state_dim",
		read: readMamba, describe: describeMamba, check: checkMamba, gaps: mambaGaps, place: placeMamba,
		splits: func(arch *Architecture, _ Dialect, _ int) []split {
			return []split{{arch.mamba().Groups, "groups of Mamba heads"}}
		},
		numbered: true, needsTE: true,
		rounded: []model.Role{model.MambaStepBias, model.MambaLogRate, model.MambaSkip},
	})
}

// What Megatron's Mamba mixer has whatever the args say. The heads are twice as wide as the model unless they are counted.
const (
	mambaKernel  = 4
	mambaNormEps = 1e-5
	mambaExpand  = 2
)

func (arch *Architecture) mamba() *model.Mamba { return &arch.first[model.MambaBlock].Mamba }

func placeMamba(p *placer, b model.Block) {
	const module = "mixer."
	m := &p.settings().Mamba
	conv := func(part string, role model.Role) {
		dotted := module + "conv1d." + part // also in torch files before release 0.19
		p.fused(cond.Pick(p.Dist || p.found(dotted), dotted, module+"conv1d_"+part), p.sections(role, []string{"x", "B", "C"}, m.Inner(), m.States(), m.States()))
	}
	convolution := func() {
		conv("weight", model.MambaConv)
		conv("bias", model.MambaConvBias)
	}
	// As a module of its own, the convolution is registered after in_proj.
	asModule := p.found(module + "conv1d.weight")
	if !asModule {
		convolution()
	}
	p.add(module+"dt_bias", p.Dense.rows(p.param(model.MambaStepBias)))
	p.add(module+"A_log", p.Dense.rows(p.param(model.MambaLogRate)))
	p.add(module+"D", p.Dense.rows(p.param(model.MambaSkip)))
	p.replicate(module+"in_proj.layer_norm_weight", b.Norm)
	p.fused(module+"in_proj.weight", p.sections(model.MambaInput, []string{"z", "x", "B", "C", "dt"}, m.Inner(), m.Inner(), m.States(), m.States(), m.Heads))
	if asModule {
		convolution()
	}
	p.add(module+"norm.weight", p.Dense.rows(p.param(model.MambaStateNorm)))
	p.add(module+"out_proj.weight", p.Dense.columns(p.param(model.MambaOutput)))
}

func readMamba(a *Reader, spec *model.Spec) {
	if a.pattern() == "" {
		return
	}
	m := model.Mamba{
		HeadDim: a.Need("mamba_head_dim", args.MaxSize), Groups: a.Need("mamba_num_groups", args.MaxHeads),
		State: a.Need("mamba_state_dim", args.MaxSize), Kernel: mambaKernel,
	}
	m.Heads = a.Size("mamba_num_heads", mambaExpand*spec.Hidden/m.HeadDim, args.MaxSize)
	for i := range spec.Layers {
		spec.Layers[i].Mamba = m
	}
}

func describeMamba(arch *Architecture, s *args.Settings) {
	m := arch.mamba()
	s.Add("mamba_num_heads", m.Heads)
	s.Add("mamba_head_dim", m.HeadDim)
	s.Add("mamba_num_groups", m.Groups)
	s.Add("mamba_state_dim", m.State)
	arch.describeNoAttention(s, m.Groups)
}

func checkMamba(arch *Architecture) error {
	switch kernel := arch.mamba().Kernel; {
	case !IsHybrid(arch.Spec):
		return fmt.Errorf("%s has Mamba mixers only in layers of one block", arch.Framework.Name)
	case kernel != mambaKernel:
		return fmt.Errorf("its Mamba convolution has length %d, and no flag changes %s's %d", kernel, arch.Framework.Name, mambaKernel)
	}
	return nil
}

func mambaGaps(arch *Architecture) []gap {
	return []gap{{"", arch.NormEps != mambaNormEps,
		fmt.Sprintf("%s gives the norm inside a Mamba mixer an epsilon of %v, and the model %v", arch.Framework.Name, mambaNormEps, arch.NormEps)}}
}
