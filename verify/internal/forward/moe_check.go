package forward

import (
	"fmt"
	"slices"

	"github.com/moeckpt/moeckpt/internal/arith"
	"github.com/moeckpt/moeckpt/internal/display"
	"github.com/moeckpt/moeckpt/internal/lists"
	"github.com/moeckpt/moeckpt/verify/internal/diagnose"
	"github.com/moeckpt/moeckpt/verify/internal/outcome"
	"github.com/moeckpt/moeckpt/verify/internal/recording"
)

// expertFindings is how many failing experts of a layer get a finding of their own.
const expertFindings = 4

// moePair is one layer's MoE block on both sides. So that the weights stream by once, all its tokens
// form one input: those forced through every expert, the recorded ones, A's stream, and B's own.
type moePair struct {
	*pass
	layer  *outcome.Layer
	place  outcome.Finding
	record recording.MoE
	// forced, streamStart and shared are rows: where the forced tokens end, where A's stream starts,
	// and where the tokens that both sides take end.
	forced, streamStart, shared int
	// experts counts the router's rows that both sides have.
	experts int
	queued  []rankExperts
	runs    []*moeRun
}

// moe prepares a layer's MoE blocks.
func (p *pass) moe(result *outcome.Layer, sides []block) computation {
	blocks := lists.Map(p.sides, func(i int, s *side) *moeBlock { return s.moe(sides[i]) })
	m := &moePair{pass: p, layer: result, place: outcome.Finding{Check: outcome.Logits, Layer: &result.Layer, Block: outcome.MoE}}
	m.queued = p.queueExperts(blocks)
	for _, b := range blocks {
		b.queueRest()
	}
	m.experts = min(blocks[0].routed(), blocks[len(blocks)-1].routed())
	if k := blocks[0].Router.TopK; p.MoE {
		m.place.Check, m.forced = outcome.MoE, arith.CeilDiv(p.perExpert*m.experts, k)
	}
	m.record = p.recordedMoE(result.Layer)
	m.streamStart = m.forced + m.record.Input.Rows()
	m.shared = m.streamStart + p.Tokens
	return func(dst, x matrix) {
		defer p.scope()()
		m.run(blocks, x)
		if p.loader.Err() != nil {
			return
		}
		m.judge()
		m.judgeRecording()
		m.warnOfDuplicates()
		m.countOwnRouting()
		if p.result.Recording != nil {
			a := m.runs[0]
			choice := table{Values: recording.Floats(a.choice[m.streamStart*a.Router.TopK:]), Cols: a.Router.TopK}
			p.result.Recording.MoE[result.Layer] = &recording.MoE{Input: p.download(p.own(a.x)), Output: p.download(p.own(a.recorded)), Choice: choice}
		}
		p.addOutputs(dst, lists.Map(m.runs, func(_ int, r *moeRun) matrix { return r.output }))
	}
}

func (m *moePair) run(blocks []*moeBlock, x matrix) {
	input := m.matrix(m.streamStart+x.Rows, x.Cols)
	m.Upload(input.RowRange(0, m.forced), m.normal(m.Tokens, m.forced).Values)
	m.Upload(input.RowRange(m.forced, m.record.Input.Rows()), m.record.Input.Values)
	m.Add(input.RowRange(m.streamStart, x.Rows), x, 1)

	unrouted := max(0, m.forced-routedForced)
	a := blocks[0].route(input.RowRange(0, m.shared), unrouted)
	a.force(m.forced, m.experts)
	m.routeByToken(a)
	m.followRecording(a)
	a.dispatch()
	m.runs = []*moeRun{a}
	if len(blocks) > 1 {
		b := blocks[1].route(input, unrouted)
		b.force(m.forced, m.experts)
		m.routeByToken(b)
		m.followA(a, b)
		b.dispatch()
		m.runs = append(m.runs, b)
	}
	for _, experts := range m.queued {
		m.runs[experts.side].runExperts(experts)
	}
	for _, r := range m.runs {
		r.combine()
	}
}

// followRecording settles near-ties as the recording did, if it says how.
func (m *moePair) followRecording(a *moeRun) {
	choice := m.record.Choice
	if choice.Cols != a.Router.TopK || choice.Rows() != m.record.Input.Rows() {
		return
	}
	for t := range choice.Rows() {
		recorded := recording.Integers(choice.Row(t))
		a.follow(m.forced+t, recorded, m.Limits.Score, &m.layer.Routing)
		if m.Logits && len(m.Expect.IDs) == choice.Rows() {
			// The stream has drifted from the recorded input, by as much as the logits may.
			a.follow(m.streamStart+t, recorded, max(m.Limits.Score, m.Limits.Logits), new(outcome.Routing))
		}
	}
}

// followA settles B's near-ties as A did. Where B agrees with A on A's input, its own stream takes the
// same experts too: there rounding noise would flip a close choice, and swamp the logits.
func (m *moePair) followA(a, b *moeRun) {
	for t := m.forced; t < m.shared; t++ {
		followed := b.follow(t, a.chosen(t), m.Limits.Score, &m.layer.Routing)
		if own := t + m.Tokens; followed && !m.Quantised && t >= m.streamStart && own < b.x.Rows {
			copy(b.chosen(own), a.chosen(t))
		}
	}
}

// countOwnRouting replaces the counts on A's input, which have been judged, by those on a quantised B's own.
func (m *moePair) countOwnRouting() {
	a, b := m.runs[0], m.runs[len(m.runs)-1]
	if !m.Quantised || b.x.Rows < m.shared+m.Tokens {
		return
	}
	m.layer.Routing = outcome.Routing{Tokens: m.Tokens}
	for t := m.streamStart; t < m.shared; t++ {
		if !sameSet(a.chosen(t), b.chosen(t+m.Tokens)) {
			m.layer.Routing.Rerouted++
		}
	}
}

// judge goes through the stages in order, and blames the combination only if all before it agree.
func (m *moePair) judge() {
	a, b := m.runs[0], m.runs[len(m.runs)-1]
	before := len(m.Log.Findings)
	if m.judgeHashTables(a, b) {
		m.judgeRouter(a, b)
	}
	m.judgeExperts(a, b)
	// A framework that skips the shared experts beside zero experts is part of what AllowRerouting excuses.
	if len(b.view.Shared) > 0 || len(a.view.Shared) > 0 && !m.AllowRerouting {
		inputs := m.inputs(sharedInputs)
		inputs[0].place.Check = m.place.Check
		m.pass.judge(inputs, &m.layer.Blocks, m.distance(a.sharedOutput, b.sharedOutput))
	}
	d := m.distance(a.routedRows(a.output), b.routedRows(b.output))
	ok := d.Relative().Within(m.Limits.Block) || m.AllowRerouting && d.Relative().Finite()
	if !ok && len(m.Log.Findings) == before {
		place := m.place
		place.Stage = diagnose.StageCombine
		m.fail(place, d, m.inputs(routerInputs))
	}
	if m.B != nil || !ok {
		m.layer.Blocks = append(m.layer.Blocks, outcome.Block{Name: outcome.MoE, Error: d.Relative(), Tolerance: m.Limits.Block, OK: ok})
	}
}

func (m *moePair) inputs(of func(block) located) []located {
	return lists.Map(m.runs, func(_ int, r *moeRun) located { return of(r.view) })
}

func (m *moePair) judgeRouter(a, b *moeRun) {
	place := m.place
	place.Stage = diagnose.StageRouter
	if d := (outcome.Distance{Gap: b.routerSum(m.shared), Norm: a.routerSum(m.shared)}); !d.Relative().Finite() {
		m.fail(place, d, m.inputs(routerInputs))
		return
	}
	routing := m.layer.Routing
	place.Message = routing.String()
	ok := routing.Rerouted == 0
	// With more or fewer zero experts a softmax has other terms, even if the choice is the same.
	if m.B != nil && a.routed() == b.routed() {
		gap := scoreGap(a.scores, b.scores)
		if !gap.Within(m.Limits.Score) {
			ok, place.Message = false, fmt.Sprintf("scores differ by %v, tolerance %v; %v", gap, outcome.Measure(m.Limits.Score), routing)
		}
		m.layer.Blocks = append(m.layer.Blocks, outcome.Block{Name: outcome.Router, Error: gap, Tolerance: m.Limits.Score, OK: ok || m.AllowRerouting})
	}
	if !ok && !m.AllowRerouting && !m.broken {
		m.Log.Add(m.diagnose(place, m.inputs(routerInputs)))
	}
}

// expertDistances compares each expert's outputs, over the tokens that both sides sent to it.
func (m *moePair) expertDistances(a, b *moeRun) []outcome.Distance {
	defer m.scope()()
	if a.sorted.Cols != b.sorted.Cols { // only one has latent experts
		return nil
	}
	k := a.Router.TopK
	sums := m.matrix(k*m.shared, 2)
	for slot := range k {
		end := m.scope()
		m.Compare(sums.RowRange(slot*m.shared, m.shared), a.slotOutput(slot, m.shared), b.slotOutput(slot, m.shared))
		end()
	}
	rows, distances := m.download(sums), make([]outcome.Distance, m.experts)
	for i, e := range a.choice {
		if e == b.choice[i] {
			row := rows.Row(i%k*m.shared + i/k)
			distances[e].Add(outcome.Distance{Gap: float64(row[0]), Norm: float64(row[1])})
		}
	}
	return distances
}

func (m *moePair) judgeExperts(a, b *moeRun) {
	distances := m.expertDistances(a, b)
	var failed []int
	for e, d := range distances {
		if !d.Relative().Within(m.Limits.Block) {
			failed = append(failed, e)
		}
	}
	if m.B != nil || len(failed) > 0 {
		m.layer.Experts = lists.Map(distances, func(_ int, d outcome.Distance) outcome.Measure { return d.Relative() })
	}
	var permutation map[int]int
	if len(failed) > 1 && m.diagnoses < maxDiagnoses {
		permutation = diagnose.Permutation(a.view.Block, b.view.Block, failed)
	}
	m.failExperts(failed, distances, permutation)
}

// failExperts reports the first few experts. Those that a permutation explains count as one.
func (m *moePair) failExperts(failed []int, distances []outcome.Distance, permutation map[int]int) {
	explained := false
	failed = slices.DeleteFunc(failed, func(e int) bool {
		_, moved := permutation[e]
		repeated := moved && explained
		explained = explained || moved
		return repeated
	})
	for i, e := range failed {
		place := m.place
		if i == expertFindings && !m.broken {
			m.Log.Add(place.Saying("%d more experts differ: %s", len(failed)-i, lists.Abridged(failed[i:])))
			break
		}
		place.Expert = &e
		if _, moved := permutation[e]; moved {
			place.Cause = diagnose.DescribePermutation(permutation)
		}
		m.fail(place, distances[e], m.inputs(func(b block) located { return expertInputs(b, e) }))
	}
}

func (m *moePair) judgeRecording() {
	rows := m.record.Input.Rows()
	if rows == 0 {
		return
	}
	want := m.upload(m.record.Output)
	distances := lists.Map(m.runs, func(_ int, r *moeRun) outcome.Distance { return m.distance(want, r.recorded.RowRange(m.forced, rows)) })
	place := m.place
	place.Block = outcome.RecordedMoE
	m.judgeRecorded(place, &m.layer.Blocks, distances, m.Limits.Recorded)

	a := m.runs[0]
	chosen := slices.Compact(slices.Sorted(slices.Values(a.choice[m.forced*a.Router.TopK : m.streamStart*a.Router.TopK])))
	warm, _ := slices.BinarySearch(chosen, a.Experts) // zero experts come last
	cold := a.Experts - warm
	if cold > 0 && m.B == nil {
		m.result.Unexercised = append(m.result.Unexercised, fmt.Sprintf("%s of layer %d that no recorded token chose", display.Count(cold, "expert"), m.layer.Layer))
	}
}
