package nanotron

import (
	"fmt"
	"iter"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/moeckpt/moeckpt/formats/pickle"
	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/shard"
)

// Each rank saves its optimizer with torch.save, as a dict:
//
//	state                  index -> {step, exp_avg, exp_avg_sq}
//	param_groups           one group for each parameter or, in early versions, one for all
//	names                  index -> the parameter's name
//	gradient_accumulator   name -> master weights, with accumulate_grad_in_fp32
//
// Loading goes by index and does not look at which name has it, so the order must be the model's own.
const (
	optimizerDir    = "optimizer"
	schedulerDir    = "lr_scheduler"
	optimizerConfig = optimizerDir + "/optimizer_config.json"
	loneScheduler   = schedulerDir + "/lr_scheduler.pt"
	schedulerRule   = "learning-rate scheduler state"
	mastersKey      = "gradient_accumulator"
)

// trainer is the Native of a model.Training.
type trainer struct {
	// zero says that each data-parallel rank holds only a slice of the state.
	zero bool
	// class is the optimizer's, as optimizer_config.json names it.
	class    string
	masters  bool
	oneGroup bool
	// parameters holds what is recorded of each, by nanotron's name.
	parameters map[string]*trained
	// scheduler is the first rank's. schedulerFile names a rank's file as the source does.
	scheduler     *pickle.Dict
	schedulerFile func(optimizerRank) string
}

// trained is what the optimizer records of a parameter besides tensors.
type trained struct {
	// index orders the parameters of one pipeline block.
	index int
	step  float32
	group *pickle.Dict
}

// optimizerRank is a place on the grid. dp is left out unless the state is sliced.
type optimizerRank struct{ pp, dp, tp, ep rank }

func optimizerRanks(g layouts.Grid, zero bool) iter.Seq[optimizerRank] {
	return func(yield func(optimizerRank) bool) {
		dp := 1
		if zero {
			dp = g.DP
		}
		for i := range g.PP * g.EP * g.TP * dp {
			r := optimizerRank{tp: rank{i / dp % g.TP, g.TP}, ep: rank{i / dp / g.TP % g.EP, g.EP}, pp: rank{i / dp / g.TP / g.EP, g.PP}}
			if zero {
				r.dp = rank{i % dp, dp}
			}
			if !yield(r) {
				return
			}
		}
	}
}

// file returns the path of the rank's file in optimizerDir or schedulerDir.
func (r optimizerRank) file(dir string) string {
	name := fmt.Sprintf("%s/%s_pp-%d-of-%d", dir, dir, r.pp.index, r.pp.of)
	if r.dp.of > 0 {
		name += fmt.Sprintf("_dp-%d-of-%d", r.dp.index, r.dp.of)
	}
	return name + fmt.Sprintf("_tp-%d-of-%d_exp-%d-of-%d.pt", r.tp.index, r.tp.of, r.ep.index, r.ep.of)
}

// schedulerFiles are the ways in which versions of nanotron name the scheduler's file.
var schedulerFiles = []func(optimizerRank) string{
	func(r optimizerRank) string { r.dp = rank{}; return r.file(schedulerDir) },
	func(r optimizerRank) string { return r.file(schedulerDir) },
	func(optimizerRank) string { return loneScheduler },
}

// local returns the rank's share of a parameter, as its model holds it.
func (r optimizerRank) local(p parameter) shard.Expr {
	name := p.fileName(layouts.Grid{TP: r.tp.of, PP: r.pp.of, EP: r.ep.of})
	if name.sharded() {
		name.tp = r.tp
	}
	if name.ep.of > 0 {
		name.ep = r.ep
	}
	e, _ := p.share(name.shard())
	if p.flipped(name) {
		return shard.Transpose(e)
	}
	return e
}

// held returns the part of a parameter whose state the rank keeps. Under ZeRO-1 it may be empty.
func (r optimizerRank) held(p parameter) shard.Expr {
	if r.dp.of == 0 {
		return r.local(p)
	}
	return shard.SplitUneven(shard.Flatten(r.local(p)), 0, r.dp.index, r.dp.of, 1)
}

// byStage lists the parameters that each pipeline stage trains. A tied head on a stage of its own is a
// copy of the embedding, and goes by its name.
func (pl placement) byStage(pp int) [][]parameter {
	stage, held := stages(pl.config, pp), make([][]parameter, pp)
	for p := range pl.parameters() {
		held[stage[p.ppBlock]] = append(held[stage[p.ppBlock]], p)
	}
	if head := len(stage) - 1; pl.spec.Tied && stage[head] > 0 {
		tied := held[0][0]
		tied.ppBlock = head
		held[stage[head]] = append(held[stage[head]], tied)
	}
	return held
}

func (t *trainer) states() []model.State {
	return slices.DeleteFunc(model.OptimizerStates(), func(s model.State) bool { return s == model.Master && !t.masters })
}

var slicedFile = regexp.MustCompile(`^` + optimizerDir + `/optimizer_pp-\d+-of-\d+_dp-\d+-of-([1-9]\d{0,4})_`)

// optimizerFiles lists the files in optimizerDir. dp counts the ZeRO-1 slices, or is 0.
func (inv *inventory) optimizerFiles() (files []string, dp int) {
	for _, omitted := range inv.omitted {
		if strings.HasPrefix(omitted.Name, optimizerDir+"/") {
			files = append(files, omitted.Name)
		}
		if match := slicedFile.FindStringSubmatch(omitted.Name); match != nil {
			dp, _ = strconv.Atoi(match[1])
		}
	}
	return files, dp
}
