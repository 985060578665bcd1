package run

import (
	"cmp"
	"fmt"
	"maps"
	"slices"

	"github.com/moeckpt/moeckpt/internal/store"
	"github.com/moeckpt/moeckpt/shard"
)

// This file works out, for a store.PartSink, which jobs each part of each file waits for, and an order
// of the jobs in which few parts are open at a time. A part here is S3's, and not a process's Part.

// An uploadFile is a file that goes out in parts.
type uploadFile struct {
	index    int // among the plan's
	partSize int64
	parts    []uploadPart
	// By tensor: the jobs that have yet to finish, the CRC terms of the others, and the parts that need its CRC.
	jobsLeft []int
	terms    []uint32
	waiters  [][]*uploadPart
}

type uploadPart struct {
	file  *uploadFile
	index int
	extent
	stored bool
	jobs   []int // that write to it
	// waits counts those jobs, and the tensors whose CRCs its frame may hold, that are not finished.
	waits int
	data  []byte
}

type uploadJob struct {
	parts   []*uploadPart // that it writes to, and that were not stored when the run began
	tensors [][2]int      // by file and tensor
	// unstored counts those parts that still are not. Until none is, terms stay out of the journal.
	unstored int
	terms    map[[2]int]uint32
}

func (f *uploadFile) partsOf(e extent) []uploadPart {
	if e.size() <= 0 {
		return nil
	}
	return f.parts[e.start/f.partSize : (e.end-1)/f.partSize+1]
}

func (u *uploader) addFile(index int) {
	planned := u.plan.Files[index]
	size, tensors := planned.Image.Size, len(planned.Tensors)
	f := &uploadFile{
		index: index, partSize: u.sink.PartSize(size),
		jobsLeft: make([]int, tensors), terms: slices.Clone(u.journal.Terms[index]), waiters: make([][]*uploadPart, tensors),
	}
	for at := int64(0); at < max(size, 1); at += f.partSize {
		_, stored := u.journal.Uploaded[index][len(f.parts)]
		f.parts = append(f.parts, uploadPart{file: f, index: len(f.parts), extent: extent{at, min(at+f.partSize, size)}, stored: stored})
	}
	u.byIndex[index] = f
}

func (u *uploader) addJob(number int) {
	job := &u.progress[number]
	for _, e := range u.plan.Extents(u.jobs[number]) {
		f, offset := u.byIndex[e.File], u.plan.Files[e.File].Image.Offsets[e.Tensor]
		if at := [2]int{e.File, e.Tensor}; !slices.Contains(job.tensors, at) {
			job.tensors = append(job.tensors, at)
			f.jobsLeft[e.Tensor]++
		}
		parts := f.partsOf(extent{offset + e.Start, offset + e.End})
		for i := range parts {
			if p := &parts[i]; !p.stored && (p.jobs == nil || p.jobs[len(p.jobs)-1] != number) {
				p.jobs, p.waits = append(p.jobs, number), p.waits+1
				job.parts, job.unstored = append(job.parts, p), job.unstored+1
			}
		}
	}
}

// awaitChecksums makes each part wait for the CRCs that its share of the frame may hold. As in a zip, the
// bytes between two tensors may hold those two, and the bytes after the last may hold all.
func (u *uploader) awaitChecksums(f *uploadFile) {
	planned := u.plan.Files[f.index]
	await := func(gap extent, tensors []int) {
		parts := f.partsOf(gap)
		for i := range parts {
			for _, t := range tensors {
				if p := &parts[i]; !p.stored && f.jobsLeft[t] > 0 {
					f.waiters[t], p.waits = append(f.waiters[t], p), p.waits+1
				}
			}
		}
	}
	var order []int
	for t := range planned.Tensors {
		if planned.Tensors[t].Size() > 0 {
			order = append(order, t)
		}
	}
	offsets, end := planned.Image.Offsets, int64(0)
	slices.SortFunc(order, func(a, b int) int { return cmp.Compare(offsets[a], offsets[b]) })
	for i, t := range order {
		await(extent{end, offsets[t]}, order[max(i-1, 0):i+1])
		end = offsets[t] + planned.Tensors[t].Size()
	}
	await(extent{end, planned.Image.Size}, order)
}

// orderJobs always goes on with the part that has been open longest, and else with the first that is left.
func (u *uploader) orderJobs() (order []int) {
	taken, opened := make([]bool, len(u.jobs)), map[*uploadPart]bool{}
	take := func(job int) (fresh []*uploadPart) {
		if !taken[job] {
			taken[job], order = true, append(order, job)
			for _, p := range u.progress[job].parts {
				if !opened[p] {
					opened[p], fresh = true, append(fresh, p)
				}
			}
		}
		return fresh
	}
	for _, file := range u.files {
		for i := range u.byIndex[file].parts {
			for open := []*uploadPart{&u.byIndex[file].parts[i]}; len(open) > 0; open = open[1:] {
				for _, job := range open[0].jobs {
					open = append(open, take(job)...)
				}
			}
		}
	}
	// A job whose parts an earlier process stored runs only for its CRC terms, which other parts may await.
	var checksumsOnly []int
	for job := range u.jobs {
		if !taken[job] && !u.journal.done(job) {
			checksumsOnly = append(checksumsOnly, job)
		}
	}
	return append(checksumsOnly, order...)
}

// inWaves cuts the jobs anew, so that none writes to more files than can have parts in memory at once.
// What two waves share is read twice, so the files that share most are kept together.
func (w *writer) inWaves(sink store.PartSink) {
	type wave struct {
		files []int
		bytes int64
	}
	waveOf := map[int]*wave{}
	for _, file := range w.files {
		size := w.plan.Files[file].Image.Size
		waveOf[file] = &wave{[]int{file}, min(size, sink.PartSize(size))}
	}
	join := func(files ...int) (fits bool) {
		all, seen := new(wave), map[*wave]bool{}
		for _, file := range files {
			if one := waveOf[file]; !seen[one] {
				seen[one], all.files, all.bytes = true, append(all.files, one.files...), all.bytes+one.bytes
			}
		}
		if fits = all.bytes <= w.identity.WaveBytes; fits {
			for _, file := range all.files {
				waveOf[file] = all
			}
		}
		return fits
	}
	if join(w.files...) {
		return
	}
	for _, set := range sharedFiles(w.jobs) {
		join(set.Files...)
	}
	for i := 1; i < len(w.files); i++ {
		join(w.files[i-1], w.files[i])
	}
	files := w.files
	w.files, w.jobs = nil, nil
	for _, file := range files {
		if one := waveOf[file]; file == one.files[0] {
			w.files = append(w.files, one.files...)
			w.jobs = append(w.jobs, w.plan.GatheredJobs(func(file int) bool { return waveOf[file] == one }, w.identity.BandBytes)...)
		}
	}
}

// sharedFiles adds up the jobs that write to the same files, and returns the largest sum first.
func sharedFiles(jobs []shard.Job) (sums []shard.Job) {
	byFiles := map[string]shard.Job{}
	for _, job := range jobs {
		key := fmt.Sprint(job.Files)
		byFiles[key] = shard.Job{Files: job.Files, Bytes: byFiles[key].Bytes + job.Bytes}
	}
	return slices.SortedFunc(maps.Values(byFiles), func(a, b shard.Job) int {
		return cmp.Or(cmp.Compare(b.Bytes, a.Bytes), slices.Compare(a.Files, b.Files))
	})
}
