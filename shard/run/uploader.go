package run

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/moeckpt/moeckpt/internal/store"
	"github.com/moeckpt/moeckpt/kernels"
	"github.com/moeckpt/moeckpt/shard"
)

// An uploader is the dispatcher for a store.PartSink. Jobs write into parts in memory, and a part is sent
// once nothing more can change it. A job starts only when its parts fit in memory, and enters the
// journal only when they are stored, so a resumed run repeats just the jobs of the parts that are missing.
type uploader struct {
	*writer
	sink     store.PartSink
	byIndex  map[int]*uploadFile
	progress []uploadJob

	lock    sync.Mutex
	changed sync.Cond
	order   []int         // the jobs yet to start
	ready   []*uploadPart // to be sent
	unsent  int           // parts, ready or not
	// active counts the jobs that run, and the parts that are ready or being sent.
	active int
	held   int64    // bytes of parts in memory
	spare  [][]byte // zeroed buffers, of the sink's least part size
}

func newUploader(w *writer, sink store.PartSink) *uploader {
	u := &uploader{writer: w, sink: sink, byIndex: map[int]*uploadFile{}, progress: make([]uploadJob, len(w.jobs))}
	u.changed.L = &u.lock
	for _, file := range w.files {
		u.addFile(file)
	}
	for job := range w.jobs {
		if !w.journal.done(job) {
			u.addJob(job)
		}
	}
	for _, file := range w.files {
		f := u.byIndex[file]
		u.awaitChecksums(f)
		for i := range f.parts {
			if p := &f.parts[i]; !p.stored {
				u.unsent++
				u.offer(p)
			}
		}
	}
	u.order = u.orderJobs()
	return u
}

// await waits until ready, and reports false if ctx ends first. The caller holds the lock.
func (u *uploader) await(ctx context.Context, ready func() bool) bool {
	defer context.AfterFunc(ctx, func() {
		u.lock.Lock()
		defer u.lock.Unlock()
		u.changed.Broadcast()
	})()
	for ctx.Err() == nil && !ready() {
		u.changed.Wait()
	}
	return ctx.Err() == nil
}

func (u *uploader) offer(p *uploadPart) {
	if p.waits == 0 {
		u.ready, u.active = append(u.ready, p), u.active+1
	}
}

func (u *uploader) eachJob(ctx context.Context, do func(job int) error) error {
	for {
		job, found, err := u.nextJob(ctx)
		if !found {
			return err
		} else if err := do(job); err != nil {
			return err
		}
	}
}

func (u *uploader) nextJob(ctx context.Context) (job int, found bool, err error) {
	u.lock.Lock()
	defer u.lock.Unlock()
	if !u.await(ctx, func() bool { return len(u.order) == 0 || u.fits(u.order[0]) }) || len(u.order) == 0 {
		return 0, false, ctx.Err()
	}
	job, u.order, u.active = u.order[0], u.order[1:], u.active+1
	u.changed.Broadcast()
	for _, p := range u.progress[job].parts {
		if err := u.allocate(p); err != nil {
			return 0, false, err
		}
	}
	return job, true, nil
}

// fits lets a job exceed the memory if nothing else could free any.
func (u *uploader) fits(job int) bool {
	var needed int64
	for _, p := range u.progress[job].parts {
		if p.data == nil {
			needed += p.size()
		}
	}
	return needed == 0 || u.held+needed <= u.Memory || u.active == 0
}

// allocate maps a part's buffer outside Go's heap, as a worker does its own.
func (u *uploader) allocate(p *uploadPart) (err error) {
	switch last := len(u.spare) - 1; {
	case p.data != nil || p.size() == 0:
		return nil
	case last >= 0 && p.size() == u.sink.PartSize(0):
		p.data, u.spare = u.spare[last], u.spare[:last]
	default:
		if p.data, err = mapBuffer(int(p.size())); err != nil {
			return err
		}
	}
	u.held += p.size()
	return nil
}

// free keeps a few buffers for the next parts, which then need no page faults. The caller has zeroed it.
func (u *uploader) free(p *uploadPart) {
	if u.held -= int64(len(p.data)); p.size() == u.sink.PartSize(0) && u.held+int64(len(u.spare)+1)*p.size() <= u.Memory && len(u.spare) < store.InFlight {
		u.spare = append(u.spare, p.data)
	} else {
		_ = unix.Munmap(p.data) // It fails only for an empty part.
	}
	p.data = nil
}

// close frees all buffers, when no goroutine uses them any more.
func (u *uploader) close() {
	for _, f := range u.byIndex {
		for i := range f.parts {
			u.spare = append(u.spare, f.parts[i].data)
		}
	}
	for _, buffer := range u.spare {
		_ = unix.Munmap(buffer) // It fails only for nil.
	}
}

// writeAt drops what belongs to a part that an earlier process stored.
func (u *uploader) writeAt(file int, data []byte, offset int64) error {
	parts := u.byIndex[file].partsOf(extent{offset, offset + int64(len(data))})
	for i := range parts {
		parts[i].patch(data, offset)
	}
	return nil
}

func (p *uploadPart) patch(data []byte, offset int64) {
	if from := max(offset, p.start); p.data != nil && from < min(offset+int64(len(data)), p.end) {
		copy(p.data[from-p.start:], data[from-offset:])
	}
}

func (u *uploader) finished(number int, terms map[[2]int]uint32) {
	u.lock.Lock()
	defer u.lock.Unlock()
	defer u.changed.Broadcast()
	job := &u.progress[number]
	release := func(parts []*uploadPart) {
		for _, p := range parts {
			p.waits--
			u.offer(p)
		}
	}
	for _, at := range job.tensors {
		f, t := u.byIndex[at[0]], at[1]
		f.terms[t] ^= terms[at]
		if f.jobsLeft[t]--; f.jobsLeft[t] == 0 {
			release(f.waiters[t])
		}
	}
	release(job.parts)
	if u.active, job.terms = u.active-1, maps.Clone(terms); job.unstored == 0 {
		u.commit(number, terms)
	}
}

// send sends parts until none is left.
func (u *uploader) send(ctx context.Context) error {
	for {
		p, terms, err := u.nextPart(ctx)
		if p == nil || err != nil {
			return err
		}
		file := u.plan.Files[p.file.index]
		if holdsFrame(file, p.extent) {
			for _, patch := range file.Image.Frame(tensorChecksums(file, terms)) {
				p.patch(patch.Data, patch.Offset)
			}
		}
		if err := u.sink.PutPart(file.Path, p.index, p.data); err != nil {
			return err
		}
		crc := kernels.UpdateCRC32(0, p.data)
		clear(p.data)
		u.stored(p, crc)
	}
}

// holdsFrame reports whether a range of a file has more than the data of one tensor.
func holdsFrame(file shard.File, e extent) bool {
	for t, offset := range file.Image.Offsets {
		if offset <= e.start && e.end <= offset+file.Tensors[t].Size() {
			return false
		}
	}
	return true
}

func (u *uploader) nextPart(ctx context.Context) (p *uploadPart, terms []uint32, err error) {
	u.lock.Lock()
	defer u.lock.Unlock()
	if !u.await(ctx, func() bool { return len(u.ready) > 0 || u.unsent == 0 }) || u.unsent == 0 {
		return nil, nil, ctx.Err()
	}
	p, u.ready, u.unsent = u.ready[0], u.ready[1:], u.unsent-1
	u.changed.Broadcast()
	return p, slices.Clone(p.file.terms), u.allocate(p)
}

func (u *uploader) stored(p *uploadPart, crc uint32) {
	u.lock.Lock()
	defer u.lock.Unlock()
	defer u.changed.Broadcast()
	u.free(p)
	u.active--
	u.mu.Lock()
	u.journal.Uploaded[p.file.index][p.index], u.dirty[p.file.index] = crc, true
	u.mu.Unlock()
	for _, number := range p.jobs {
		job := &u.progress[number]
		if job.unstored--; job.unstored == 0 {
			u.commit(number, job.terms)
			job.terms = nil
		}
	}
}

// checkUploaded compares the CRCs of a file's parts, as they were sent by whatever process, with the
// CRC that its tensors and its final frame give.
func (w *writer) checkUploaded(sink store.PartSink, index int, want uint32) error {
	size, crc := w.plan.Files[index].Image.Size, uint32(0)
	for part, partCRC := range w.journal.Uploaded[index] {
		crc ^= shift(partCRC, max(0, size-int64(part+1)*sink.PartSize(size)))
	}
	if crc != want {
		return fmt.Errorf("%s: the parts that were uploaded have CRC-32 %08x, but the file should have %08x; %s", w.name(index), crc, want, startAgain)
	}
	return nil
}

// holdsUploaded reports whether the sink still has the parts of a file that a journal records.
func holdsUploaded(sink store.PartSink, file shard.File, uploaded map[int]uint32) (bool, error) {
	stored, err := sink.Parts(file.Path, file.Image.Size)
	for part := range uploaded {
		if part < 0 || part >= len(stored) || !stored[part] {
			return false, err
		}
	}
	return stored != nil && uploaded != nil, err
}

// planUploads records the choices that all processes of a run to a store.PartSink must share.
func (r *runner) planUploads() {
	sink, inParts := r.sink.(store.PartSink)
	if !inParts {
		return
	}
	// A file has two or three parts open, and as many again should be on their way.
	r.identity.WaveBytes = r.Memory / 5
	// Weights that are their own marker, as a lone model.safetensors is, are held back only to be verified.
	r.identity.BareMarker = !r.verifies && slices.ContainsFunc(r.plan.Files, func(f shard.File) bool {
		return f.Path == r.Manifest.Marker && len(f.Tensors) > 0 && f.Image.Size > sink.PartSize(0)
	})
}
