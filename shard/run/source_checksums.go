package run

import (
	"context"
	"fmt"
	"slices"
	"sort"

	"github.com/moeckpt/moeckpt/internal/manifest"
	"github.com/moeckpt/moeckpt/internal/store"
	"github.com/moeckpt/moeckpt/tensor"
)

// An audit checks the source against the CRCs that it records: those of its zip entries, and those
// of whole files in a moeckpt.json. It sums the data as it passes, and afterwards reads only the rest.
type audit struct {
	// planned and storages are in the order in which the plan first uses them.
	planned  []*store.File
	storages []*auditedStorage
	recorded []*auditedFile
	byFile   map[*store.File]*auditedFile
}

type auditedFile struct {
	*store.File
	recorded        *manifest.File // or nil
	planned, zipped bool
	cuts            []int64
	stretches       stretches // they tile the file, if it has any CRC
}

type auditedStorage struct {
	tensor.Storage
	name      string // of a tensor that lies in it
	file      *auditedFile
	inherited bool // an earlier process took data from it
}

func newAudit(sources []tensor.View, inputs []Input) *audit {
	a := &audit{byFile: map[*store.File]*auditedFile{}}
	for _, input := range inputs {
		if file, ok := input.File.(*store.File); ok && input.Recorded != nil {
			a.byFile[file] = &auditedFile{File: file, recorded: input.Recorded}
			a.recorded = append(a.recorded, a.byFile[file])
		}
	}
	type place struct {
		file   *store.File
		offset int64
	}
	known := map[place]bool{}
	for _, view := range sources {
		file, ok := view.File.(*store.File)
		if !ok || view.Size() == 0 {
			continue
		}
		if a.byFile[file] == nil {
			a.byFile[file] = &auditedFile{File: file}
		}
		f := a.byFile[file]
		if !f.planned {
			f.planned, a.planned = true, append(a.planned, file)
		}
		if s := view.Storage; s != nil && !known[place{file, s.Offset}] {
			known[place{file, s.Offset}], f.zipped = true, true
			f.cuts, a.storages = append(f.cuts, s.Offset, s.Offset+s.Size), append(a.storages, &auditedStorage{Storage: *s, name: view.Name, file: f})
		} else if s == nil && f.recorded != nil {
			f.cuts = append(f.cuts, view.Offset) // Parts share out tensors, and pass on only whole stretches.
		}
	}
	for _, f := range a.byFile {
		if f.zipped || f.recorded != nil {
			f.stretches, f.cuts = cutFile(f.Size(), f.cuts), nil
		}
	}
	return a
}

// watch observes all reads of the source until stop is called.
func (a *audit) watch() (stop func()) {
	for file, f := range a.byFile {
		if f.stretches != nil {
			file.Observe = f.stretches.add
		}
	}
	return func() {
		for file := range a.byFile {
			file.Observe = nil
		}
	}
}

func (s *auditedStorage) stretches() stretches {
	all := s.file.stretches
	from := func(offset int64) int {
		return sort.Search(len(all), func(i int) bool { return all[i].start >= offset })
	}
	return all[from(s.Offset):from(s.Offset+s.Size)]
}

// pending lists the storages from which data was taken and that have not passed yet.
func (a *audit) pending() (pending []int) {
	for i, s := range a.storages {
		crc, summed := s.stretches().checksum()
		if (summed > 0 || s.inherited) && (summed < s.Size || crc != s.CRC32) {
			pending = append(pending, i)
		}
	}
	return pending
}

// sums returns what a journal keeps of the recorded files: see journal.Sums.
func (a *audit) sums() (sums []uint32) {
	var number uint32
	for _, f := range a.recorded {
		for i := range f.stretches {
			if terms, summed := f.stretches[i].sum(); summed == f.stretches[i].size() {
				sums = append(sums, number, terms)
			}
			number++
		}
	}
	return sums
}

// inherit takes over what another process learnt from the same versions of the files.
func (a *audit) inherit(j *journal) {
	for _, i := range j.Unaudited {
		if i >= 0 && i < len(a.storages) {
			a.storages[i].inherited = true
		}
	}
	number, sums := uint32(0), j.Sums
	for _, f := range a.recorded {
		for i := range f.stretches {
			if s := &f.stretches[i]; len(sums) >= 2 && sums[0] == number {
				s.terms, s.summed, s.unread, sums = sums[1], s.size(), nil, sums[2:]
			}
			number++
		}
	}
}

// checkStorages fails if data was taken from a zip entry whose CRC is wrong. Call it when watching has stopped.
func (a *audit) checkStorages(ctx context.Context, workers int) error {
	return forEach(ctx, workers, a.pending(), func(i int) error {
		s := a.storages[i]
		if err := s.stretches().readRest(ctx, s.file.File); err != nil {
			return err
		}
		if crc, _ := s.stretches().checksum(); crc != s.CRC32 {
			return fmt.Errorf("%s: %s: the data has CRC-32 %08x, but the file records %08x; it was damaged after it was saved, so copy it again",
				s.file.Name(), s.name, crc, s.CRC32)
		}
		return nil
	})
}

// checkFiles warns of each file that differs from its entry in moeckpt.json. People do edit and
// retrain outputs, so that is no error.
func (a *audit) checkFiles(ctx context.Context, workers int, warn func(string)) error {
	worthwhile := slices.DeleteFunc(slices.Clone(a.recorded), func(f *auditedFile) bool { return f.Size() != f.recorded.Size || !f.worthReading() })
	if err := forEach(ctx, workers, worthwhile, func(f *auditedFile) error { return f.stretches.readRest(ctx, f.File) }); err != nil {
		return err
	}
	var changed []string
	for _, f := range a.recorded {
		if crc, summed := f.stretches.checksum(); f.Size() != f.recorded.Size || summed == f.Size() && crc != uint32(f.recorded.CRC32) {
			changed = append(changed, f.Name())
		}
	}
	const most = 8
	for _, name := range changed[:min(most, len(changed))] {
		warn(fmt.Sprintf("%s does not have the checksum that %s records: it was edited or damaged after moeckpt wrote it", name, manifest.Name))
	}
	if len(changed) > most {
		warn(fmt.Sprintf("%d more files do not have their recorded checksums; moeckpt check lists them", len(changed)-most))
	}
	return nil
}

// worthReading reports whether to read the rest of a file for its checksum. Much unread data is not
// worth it where zip CRCs vouch for what was taken, as in ranks full of replicas, or where only a header was.
func (f *auditedFile) worthReading() bool {
	const largestIndex = 32 << 20
	_, summed := f.stretches.checksum()
	switch rest := f.Size() - summed; {
	case f.zipped:
		return rest <= 1<<20+f.Size()/64
	case !f.planned:
		return rest <= largestIndex
	}
	return true
}
